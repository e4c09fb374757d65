import pytest

from marin_dagster.core import Stored, UserError
from marin_dagster.evals import Evaluate, HarnessTask, HeldOutTask, Unigram

MISTAKES = {
    "nothing to evaluate": lambda lab: Evaluate("e", model=lab.model),
    "takes checkpoint": lambda lab: Evaluate("e", model=lab.tokens, tasks=["piqa"]),
    "Give a Train step": lambda lab: Evaluate("e", model=lab.config, tasks=["piqa"]),
    "takes task": lambda lab: Evaluate("e", model=lab.model, tasks=[lab.held_out]),
    "tasks must be a list": lambda lab: Evaluate("e", model=lab.model, tasks=[{"task": "piqa"}]),
    "domains must be a dict": lambda lab: Evaluate("e", model=lab.model, domains=[lab.held_out]),
    "needs a text label and a step": lambda lab: Evaluate("e", model=lab.model, domains={"a": "a.jsonl"}),
    "'macro' is the mean": lambda lab: Evaluate("e", model=lab.model, domains={"macro": lab.held_out}),
    "limit is 0.5. Set it to a whole number": lambda lab: Evaluate("e", model=lab.model, tasks="piqa", limit=0.5),
    "no weight below 0": lambda lab: Unigram("u", data={lab.tokens: 0}, domains={"a": lab.held_out}),
    "items is 3": lambda lab: HeldOutTask("t", domains={"a": lab.held_out}, items=3),
    "cannot name a task": lambda lab: HeldOutTask("t", domains={"a": lab.held_out}, task="a/b"),
    "data must be a dict": lambda lab: HarnessTask("piqa", data="test.jsonl"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_show_at_declaration(lab, message):
    with pytest.raises(UserError, match=message):
        MISTAKES[message](lab)


def test_inputs_may_be_stored_names_or_checkpoints(lab):
    step = Evaluate("e", model=lab.model.checkpoint(5), domains={"a": Stored("web")}, tasks=Stored("task"))
    assert step.parents == (lab.model,)
    assert step.tasks == (Stored("task"),)
