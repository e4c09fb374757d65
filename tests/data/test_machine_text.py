import pytest

from marin_dagster.core import Files, UserError
from marin_dagster.data.documents import read_documents
from marin_dagster.data.machine_text import MachineText, machine_corpus

MODULE = '''# coding: latin-1
"""About the café."""
class Café: "One line."
try:
    def brew():
        """Brews.

        Slowly."""
        return "kept"
finally:
    def empty():
        """Only this."""
'''
CODE = """# coding: latin-1
class Café: pass
try:
    def brew():
        return "kept"
finally:
    def empty():
        pass
"""


@pytest.fixture
def sources(tmp_path):
    folder = tmp_path / "python"
    files = {
        "cafe.py": MODULE.encode("latin-1"),
        "broken.py": b"print 'old'",
        "a.dist-info/METADATA": "Name: a\r\nVersion: 1\r\n\r\n# Über a\r\n".encode(),
        "bare.dist-info/METADATA": b"Name: bare\n",
        "own.dist-info/METADATA": b"Name: marin_dagster\n\nOur own README.\n",
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize(
    ("domain", "pattern", "text", "removed", "digest"),
    [
        ("code", "*.py", CODE, {"unreadable": 1}, "2c89a4df072f802f1d05412e483d5074daae1d4df4b6417afef46a5609dc29e4"),
        (
            "docstrings",
            "*.py",
            "About the café.\n\nOne line.\n\nBrews.\n\nSlowly.\n\nOnly this.",
            {"unreadable": 1},
            "8d3f5af87bf0118feacf0ad70951a75f2f3fcf801ce7b4b8ef13a0a858a57dd4",
        ),
        (
            "packages",
            "*/METADATA",
            "# Über a\n",
            {"blank": 2},
            "c6a9e662829a7afefe8febd2b679e6ec8abbe95f805c9b31641648f8c0e54c00",
        ),
    ],
    ids=["code", "docstrings", "packages"],
)
def test_each_domain_gets_its_own_text(build, sources, domain, pattern, text, removed, digest):
    artifact = build(MachineText(domain, source=Files(str(sources / pattern)), domain=domain))
    assert [document["text"] for document in read_documents(artifact)] == [text]
    assert artifact.metrics["removed"] == removed
    assert (MachineText.version, artifact.digest) == (1, digest)


def test_an_installation_without_text_says_what_to_do(build, sources):
    with pytest.raises(UserError, match="--data DIR"):
        build(MachineText("none", source=Files(str(sources / "broken.py")), domain="code"))


@pytest.mark.parametrize("domain", ["code", "docstrings", "packages"])
def test_this_machine_has_enough_text(build, domain):
    step = machine_corpus()[domain]
    artifact = build(step)
    assert artifact.name == f"quickstart/{domain}-raw"
    assert len(step.source.observe().listing) < 1000
    assert 500_000 < artifact.result["bytes"] < 8_000_000
    assert "unreadable" not in artifact.metrics["removed"]
