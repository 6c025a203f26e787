"""Which tokens of a record take loss."""

import pytest

from megatron_npu.errors import DataError
from megatron_npu.training.data.examples import Encoder
from tests.training.engines.fsdp2.commands import TEMPLATE, word_tokenizer

CHAT = [{"role": role, "content": f"w{n}"} for n, role in enumerate(["system", *["user", "assistant"] * 2], 1)]
SHARE_GPT = [{"from": who, "value": f"w{n}"} for n, who in enumerate(["human", "gpt"] * 2, 2)]
WHOLE_CHAT = "<s> <system> w1 <end> <user> w2 <end> <assistant> W3 <END> <user> w4 <end> <assistant> W5 <END>"
# As with models that reason: only the last answer shows its thoughts.
FORGETFUL = TEMPLATE.replace("{{ m.content }}", "{{ 'w9 ' if loop.last and m.role == 'assistant' }}{{ m.content }}")


def shown(record, template=TEMPLATE, **columns):
    """Each example, with the tokens that take loss in capitals."""
    tokenizer = word_tokenizer()
    return [
        " ".join(
            word.upper() if is_target else word
            for word, is_target in zip(tokenizer.convert_ids_to_tokens(each.ids.tolist()), each.is_target, strict=True)
        )
        for each in Encoder(tokenizer, template, columns).examples("line 3", record)
    ]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT, "prompt": None},
        {"conversations": SHARE_GPT, "system": "w1"},
        {"system": "w1", "history": [["w2", "w3"]], "instruction": "w4", "input": "", "output": "w5"},
    ],
)
def test_only_the_answers_of_a_chat_take_loss(record):
    assert shown(record) == [WHOLE_CHAT]


def test_records_without_a_template():
    assert shown("w1 w2") == shown({"text": "w1 w2 <end>"}) == shown({"a": "w1 w2"}, text="a") == ["<s> W1 W2 <END>"]
    assert shown({"instruction": "w1", "input": "w2 ", "completion": "w3"}, None) == ["<s> w1 w2 W3 <END>"]
    assert shown({"q": "w1 ", "a": "w2"}, None, prompt="q", response="a") == ["<s> w1 W2 <END>"]
    assert shown({"text": ""}) == ["<s> <end>"]


def test_keys_match_in_any_case_and_exact_ones_win():
    assert shown({"Instruction": "w1", "INPUT": "w2 ", "Output": "w3"}, None) == ["<s> w1 w2 W3 <END>"]
    assert shown({"Messages": [{key.title(): text for key, text in turn.items()} for turn in CHAT]}) == [WHOLE_CHAT]
    assert shown({"Body": "w1 <end> <end>"}, text="body") == ["<s> W1 <END>"]
    assert shown({"text": "w1", "Text": "w2", "Prompt": "w3", "Response": "w4"}) == ["<s> W1 <END>"]


def test_a_template_that_rewrites_earlier_answers_gives_an_example_for_each():
    assert shown({"messages": CHAT[1:]}, FORGETFUL) == [
        "<s> <user> w2 <end> <assistant> W9 W3 <END>",
        "<s> <user> w2 <end> <assistant> w3 <end> <user> w4 <end> <assistant> W9 W5 <END>",
    ]


@pytest.mark.parametrize(
    ("record", "template", "message"),
    [
        (5, TEMPLATE, "write it as an object"),
        ({"prompt": "w1", "response": None}, TEMPLATE, r"has values for \['prompt'\]"),
        ({"messages": [{"role": "robot", "content": "w1"}]}, TEMPLATE, "the role 'robot'"),
        ({"messages": "w1"}, TEMPLATE, "write it as a list"),
        ({"text": "\udce9"}, TEMPLATE, "not valid UTF-8"),
        ({"messages": CHAT}, None, "needs a chat template"),
        ({"messages": CHAT}, "{{ raise_exception('no system role') }}", "no system role"),
    ],
)
def test_a_bad_record_is_named(record, template, message):
    with pytest.raises(DataError, match=f"line 3: .*{message}"):
        shown(record, template)
