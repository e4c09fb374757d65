"""datatrove's tokenizer on a folder of Parquet: `_tokens.py TOKENIZER_JSON FOLDER OUT WORKERS`."""

import os
import sys

EOS = "<|endoftext|>"
# Its default of 10,000 holds the encodings of the whole corpus at once, and is slower.
BATCH_SIZE = 256


def main(tokenizer_json, folder, out, workers):
    # It gives each task whole files. With fewer files than workers, a task then still encodes on all cores.
    os.environ["TOKENIZERS_PARALLELISM"] = "true"
    from datatrove.executor.local import LocalPipelineExecutor
    from datatrove.pipeline.readers import ParquetReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    reader = ParquetReader(folder, glob_pattern="*.parquet", read_metadata=False)
    tokenizer = DocumentTokenizer(
        f"{out}/tokens", tokenizer_json, eos_token=EOS, batch_size=BATCH_SIZE, shuffle_documents=False
    )
    options = {"tasks": int(workers), "workers": int(workers), "logging_dir": f"{out}/logs", "skip_completed": False}
    LocalPipelineExecutor([reader, tokenizer], **options).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
