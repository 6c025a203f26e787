"""Exactly the answers, and the token that ends each, take loss; and an export renders what training saw."""

import json

import pytest

from megatron_npu.errors import ConfigError, DataError
from megatron_npu.training.data.chats.chat import BrokenRecord
from megatron_npu.training.data.chats.formats import ChatFormat
from megatron_npu.training.data.chats.named import LAYOUTS
from megatron_npu.training.data.chats.schema import HANDLERS, Schema
from megatron_npu.training.data.examples import Encoder
from megatron_npu.training.data.tally import Tally
from tests.training.data.chats import BAR, OWN, letter_tokenizer, text_of, turns

CHAT = {"messages": turns("Q", "A", "R", "B", system="S")}
CALL = {"name": "f", "arguments": {"x": 1}}
TOOL_CHAT = [
    *turns("Q"),
    {"role": "assistant", "content": None, "tool_calls": [{"function": CALL | {"arguments": '{"x": 1}'}}]},
    {"role": "tool", "content": "T"},
    {"role": "assistant", "content": "B"},
]
CALLED = f"<user>Q<end>\n<assistant>¦{json.dumps(CALL)}<end>¦\n<tool>T<end>\n<assistant>¦B<end>¦\n"
EACH, ASK = "{% for m in messages %}", "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
EMPTY = "<think>\n\n</think>\n\n"


def shown(record, template=OWN, name=None, thinking="none", schema=None, tally=None):
    tokenizer = letter_tokenizer(template)
    encoder = Encoder(tokenizer, ChatFormat.choose(tokenizer, name, thinking), schema or {})
    return [text_of(tokenizer, each.ids, each.is_target) for each in encoder.examples("line 1", record, tally)]


@pytest.mark.parametrize(
    ("template", "expected", "ends"),
    [
        (OWN, ["<system>S<end>\n<user>Q<end>\n<assistant>¦A<end>¦\n<user>R<end>\n<assistant>¦B<end>¦\n"], ["<end>"]),
        pytest.param(
            "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
            "[{{ messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }}]"
            "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}",
            ["[SQ]¦ A</s>¦", "[Q] A</s>[SR]¦ B</s>¦"],
            ["</s>"],
            id="the system text moves to the last question",
        ),
        pytest.param(
            "{% for m in messages if m.role != 'system' %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
            "{{ messages[0].content ~ '<end>' if messages[0].role == 'system' }}"
            "{% if add_generation_prompt %}<assistant>{% endif %}",
            [
                "<user>Q<end>S<end><assistant>¦A<end>¦S<end>",
                "<user>Q<end><assistant>A<end><user>R<end>S<end><assistant>¦B<end>¦S<end>",
            ],
            ["<end>"],
            id="the system text comes last",
        ),
        pytest.param(
            EACH + "<{{ m.role }}>{{ m.content }}" + ASK,
            ["<system>S<user>Q<assistant>¦A<user>¦R<assistant>¦B<user>¦"],
            ["<user>"],
            id="the next role's tag ends an answer",
        ),
        pytest.param(
            EACH + "{{ m.role }}:{{ m.content }} {% endfor %}{{ 'assistant:' if add_generation_prompt }}",
            ["system:S user:Q assistant:¦A</s>¦", "system:S user:Q assistant:A user:R assistant:¦B</s>¦"],
            ["</s>"],
            id="nothing ends an answer",
        ),
        pytest.param(
            EACH + "<{{ m.role }}>{{ m.content }}<end>{% endfor %}{{ '<assistant><think>' if add_generation_prompt }}",
            ["<system>S<end><user>Q<end><assistant>¦A<end>¦<user>R<end><assistant>¦B<end>¦"],
            ["<end>"],
            id="the generation prompt opens a thought",
        ),
        pytest.param(
            EACH + "<{{ m.role }}>{{ m.content }}<end>{% endfor %}",
            ["<system>S<end><user>Q<end><assistant>¦A<end>¦<user>R<end><assistant>¦B<end>¦"],
            ["<end>"],
            id="there is no generation prompt",
        ),
        pytest.param(
            EACH + "{{ m.content }}<end>{% endfor %}{{ '>' if add_generation_prompt else eos_token }}",
            ["S<end>Q<end>¦A<end>¦</s>", "S<end>Q<end>A<end>R<end>¦B<end>¦</s>"],
            ["<end>"],
            id="another token ends the chat",
        ),
        pytest.param(
            "{{ strftime_now('%d %b %Y, %H') }}" + EACH + "{{ m.content }}<end>{% endfor %}",
            ["26 Jul 2024, 00S<end>Q<end>¦A<end>¦R<end>¦B<end>¦"],
            ["<end>"],
            id="it reads the clock",
        ),
        pytest.param(EACH + "{{ m.content }}## {% endfor %}", ["S## Q## ¦A##¦ R## ¦B##¦ "], [], id="text ends it"),
    ],
)
def test_the_answers_under_a_jinja_template(template, expected, ends):
    assert shown(CHAT, template) == expected
    chosen = ChatFormat.choose(tokenizer := letter_tokenizer(template), None)
    assert tokenizer.convert_ids_to_tokens(chosen.end_ids) == ends
    assert bool(chosen.notices) == (not ends)


def test_an_answer_that_repeats_the_question_or_the_template_is_not_searched_for():
    assert shown({"messages": turns("A<end>", "A", "A", "")}) == [
        "<user>A<end><end>\n<assistant>¦A<end>¦\n<user>A<end>\n<assistant>¦<end>¦\n"
    ]


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}", "an answer exactly once"),
        (EACH + "{{ m.content * 2 }}{% endfor %}", "an answer exactly once"),
        ("{% for m in messages | reverse %}{{ m.content }}<end>{% endfor %}", "the question before its answer"),
    ],
)
def test_a_template_whose_answers_cannot_be_found_is_refused_by_name(tmp_path, template, reason):
    (path := tmp_path / "odd.jinja").write_text(template)
    with pytest.raises(DataError, match=f"odd.jinja, as it does not show {reason}"):
        shown(CHAT, name=str(path))


def test_a_question_takes_no_loss_where_the_answer_changes_what_precedes_it():
    with pytest.raises(DataError, match="in a way that depends on the answer"):
        shown({"messages": TOOL_CHAT}, "<s>{{ 'tools' if messages[-1].tool_calls else 'plain' }}" + OWN)


def test_tool_calls_reach_each_template_in_the_form_that_it_reads():
    assert shown({"messages": TOOL_CHAT}) == [CALLED]
    as_text = OWN.replace("c.function | tojson", "'f' + c.function.arguments")
    assert shown({"messages": TOOL_CHAT}, as_text) == [CALLED.replace(json.dumps(CALL), 'f{"x": 1}')]
    by_tag = OWN.replace("{{ '<end>\n' }}", "")
    assert shown({"messages": TOOL_CHAT}, by_tag) == [
        f"<user>Q<assistant>¦{json.dumps(CALL)}<tool>¦T<assistant>¦B<user>¦"
    ]
    with pytest.raises(DataError, match="leaves out this tool call"):
        shown({"messages": TOOL_CHAT}, EACH + "{{ m.content }}<end>" + ASK)


def _im(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def _llama(role):
    return f"<|start_header_id|>{role}<|end_header_id|>\n\n"


ASKED = {text: _im("user", text) + "<|im_start|>assistant\n" for text in "QR"}
NAMED = {
    "qwen3": f"{_im('system', 'S')}{ASKED['Q']}{EMPTY}¦A<|im_end|>\n¦{ASKED['R']}{EMPTY}¦B<|im_end|>\n¦",
    "qwen": f"{_im('system', 'S')}{ASKED['Q']}¦A<|im_end|>¦\n{ASKED['R']}¦B<|im_end|>¦",
    "deepseek3": "<s>S<|User|>Q<|Assistant|>¦A</s>¦<|User|>R<|Assistant|>¦B</s>¦".replace("|", BAR),
    "deepseek2": "<s>S\n\nUser: Q\n\nAssistant:¦A</s>¦User: R\n\nAssistant:¦B</s>¦",
    "deepseek2-lite": "<s>S\n\nUser: Q\n\nAssistant:¦A</s>¦User: R\n\nAssistant:¦B</s>¦",
    "llama3": f"<s>{_llama('system')}S<|eot_id|>{_llama('user')}Q<|eot_id|>{_llama('assistant')}¦A<|eot_id|>¦"
    f"{_llama('user')}R<|eot_id|>{_llama('assistant')}¦B<|eot_id|>¦",
    "llama2": "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nQ [/INST]¦A</s>¦<s>[INST] R [/INST]¦B</s>¦",
    "cpm": "<s>S<用户>Q<AI>¦A</s>¦<用户>R<AI>¦B</s>¦",
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_named_template_and_its_jinja(name):
    assert shown(CHAT, name=name) == [NAMED[name]]
    tokenizer = letter_tokenizer()
    jinja = ChatFormat.choose(tokenizer, name).jinja()
    for messages in (CHAT["messages"], turns("{0} {{ 'Q' }}", ' "A"\n')):
        (seen,) = shown({"messages": messages}, name=name)
        options = {"chat_template": jinja, "tokenize": False}
        assert tokenizer.apply_chat_template(messages, **options) == seen.replace("¦", "")
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, **options)
        assert prompt == "".join(seen.split("¦")[:-2])


def test_each_piece_of_a_named_template_is_tokenized_alone():
    tokenizer = letter_tokenizer()
    encoder = Encoder(tokenizer, ChatFormat.choose(tokenizer, "qwen"), {})
    (example,) = encoder.examples("", {"messages": turns("Q", "\nA")})
    assert tokenizer.convert_ids_to_tokens(example.ids[-4:].tolist()) == ["\n", "\n", "A", "<|im_end|>"]
    assert "You are a helpful assistant." in tokenizer.decode(example.ids)


@pytest.mark.parametrize(
    ("thinking", "pairs", "first", "second"),
    [
        ("none", False, "¦<think>t</think>\nA<|im_end|>\n¦", f"{EMPTY}¦B"),
        ("true", False, "¦<think>t</think>\nA<|im_end|>\n¦", f"¦{EMPTY}B"),
        ("false", False, f"{EMPTY}¦A<|im_end|>\n¦", f"{EMPTY}¦B"),
        ("true", True, "A<|im_end|>\n", f"¦{EMPTY}B"),
    ],
)
def test_thinking(thinking, pairs, first, second):
    messages = turns("Q", "<think>t</think>\nA", "R", "B")
    record = {"messages": messages[:-1], "chosen": "B", "rejected": "C"} if pairs else {"messages": messages}
    seen = shown(record, name="qwen3", thinking=thinking, schema=Schema(pairs=pairs))[0]
    assert seen == f"{ASKED['Q']}{first}{ASKED['R']}{second}<|im_end|>\n¦"
    tokenizer = letter_tokenizer()
    options = {"chat_template": ChatFormat.choose(tokenizer, "qwen3", thinking).jinja(pairs), "tokenize": False}
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, **options)
    assert prompt == "".join(seen.split("¦")[:-2])


def test_tools_under_a_named_template_go_through_the_tokenizers_own_and_so_does_the_export():
    assert shown({"messages": TOOL_CHAT}, name="qwen3", tally=(tally := Tally())) == [CALLED]
    assert tally.by_own_template == 1
    jinja = ChatFormat.choose(tokenizer := letter_tokenizer(), "qwen3").jinja()
    options = {"tools": [CALL], "add_generation_prompt": True, "tokenize": False}
    own = tokenizer.apply_chat_template(turns("Q"), **options)
    assert tokenizer.apply_chat_template(turns("Q"), chat_template=jinja, **options) == own
    assert ChatFormat.choose(letter_tokenizer(jinja), "qwen3").jinja() == jinja
    with pytest.raises(DataError, match="qwen3 has no place for tools"):
        shown({"messages": TOOL_CHAT}, None, name="qwen3")


@pytest.mark.parametrize("name", ["qwen3", None, "exported.jinja"])
def test_the_tokenizer_of_an_export_gives_the_tokens_that_the_model_was_tuned_on(name, tmp_path, monkeypatch):
    """A run that began from a checkpoint resumes with that tokenizer, and the next stage starts with it."""
    exported = ChatFormat.choose(letter_tokenizer(), "qwen3").jinja()
    (tmp_path / "exported.jinja").write_text(exported)
    monkeypatch.chdir(tmp_path)
    for record in ({"messages": TOOL_CHAT}, {"messages": [*turns("Q", "A"), *TOOL_CHAT]}):
        assert shown(record, exported, name) == shown(record, name="qwen3")
    assert ChatFormat.choose(letter_tokenizer(exported), "qwen").jinja().count("<end>") == 1


def test_a_template_may_read_the_keys_of_sharegpt():
    template = EACH + "{{ '<assistant>' if m['from'] == 'gpt' else m['from'] ~ ':' }}{{ m['value'] }}<end>" + ASK
    record = {"conversations": share_gpt(("human", "Q"), ("gpt", "A"))}
    assert shown(record, template) == ["human:Q<end><assistant>¦A<end>¦"]


def test_names_that_stand_for_the_tokenizers_own_template():
    assert shown(CHAT, name="glm4_moe") == shown(CHAT, name="gpt") == shown(CHAT)
    assert "tokenizer's own" in ChatFormat.choose(letter_tokenizer(), "gpt").notices[0]
    with pytest.raises(ConfigError, match="gpt stands for the tokenizer's own chat template, and it has none"):
        shown(CHAT, None, name="gpt")


@pytest.mark.parametrize("name", [None, "qwen", "qwen3"])
def test_a_weight_of_0_takes_no_loss(name):
    (whole,) = shown({"messages": (messages := turns("Q", "A", "R", "B"))}, name=name)
    messages[1]["weight"] = 0
    assert shown({"messages": messages}, name=name) == [whole.replace("¦", "", 2)]
    assert shown({"messages": messages, "weight": 0}, name=name) == [whole.replace("¦", "")]


def test_what_is_not_used_is_named():
    messages = turns("Q", "A", system="S")
    messages[2] |= {"reasoning_content": "why", "weight": 0.5}
    template = EACH + "{{ m.content if m.role != 'system' }}<end>" + ASK
    shown({"messages": messages, "id": 7, "note": None, "tools": [CALL]}, template, tally=(tally := Tally()))
    for word in ("'id'", "'tools'", "'reasoning_content'", "'weight'", "system message"):
        assert sum(word in name for name in tally.unused) == 1, word
    assert len(tally.unused) == 5


def handled(handler, record, map_keys=None, tally=None):
    (name,) = (name for name in HANDLERS if name.startswith(handler))
    return shown(record, schema=Schema.from_flags(name, map_keys and json.dumps(map_keys), "Pair" in name), tally=tally)


def share_gpt(*pairs):
    return [{"from": who, "value": text} for who, text in pairs]


def test_the_handlers():
    alpaca = {"instruction": "", "input": "R", "output": "B", "history": [["Q", "A"]], "system": "S"}
    assert handled("AlpacaStyleI", alpaca, {"history": "history", "system": "system"}) == shown(CHAT)
    assert handled("AlpacaStyleI", alpaca, tally=(tally := Tally())) == shown({"messages": turns("R", "B")})
    assert set(tally.unused) == {"the field 'history'", "the field 'system'"}
    assert handled("AlpacaStyleI", alpaca, {"prompt": "system", "query": ""}) == shown({"messages": turns("S", "B")})
    with pytest.raises(BrokenRecord, match="no key 'instruction'"):
        handled("AlpacaStyleI", {"question": "Q", "input": "", "output": "B"})
    calls = share_gpt(("me", "Q"), ("function_call", json.dumps(CALL)), ("observation", "T"), ("gpt", "B"))
    keys = {"tools": "t", "tags": {"user_tag": "me"}}
    assert handled("SharegptStyleI", {"conversations": calls, "t": '[{"a": 1}]'}, keys) == ['{"a": 1}' + CALLED]
    led = {"conversations": share_gpt(("system", "S"), ("human", "Q"), ("gpt", "A")), "s": "other"}
    assert handled("SharegptStyleI", led, {"system": "s"}) == shown({"messages": turns("Q", "A", system="S")})
    twice = [*TOOL_CHAT[:3], *TOOL_CHAT[2:]]
    assert handled("OpenAI", {"messages": twice}) == [CALLED.replace("<tool>T<end>\n", "<tool>T<end>\n" * 2)]


def test_pairs_take_loss_on_the_last_answer_in_every_spelling():
    expected = [f"<user>Q<end>\n<assistant>A<end>\n<user>R<end>\n<assistant>¦{each}<end>¦\n" for each in "BC"]
    alpaca = {"instruction": "R", "h": [["Q", "A"]], "chosen": "B", "rejected": "C"}
    assert handled("AlpacaStyleP", alpaca, {"history": "h"}) == expected
    *before, chosen, rejected = share_gpt(("human", "Q"), ("gpt", "A"), ("human", "R"), ("gpt", "B"), ("gpt", "C"))
    assert handled("SharegptStyleP", {"conversations": before, "chosen": chosen, "rejected": rejected}) == expected
    for record in (
        {"prompt": before, "chosen": [chosen], "rejected": [rejected]},
        {"prompt": "R", "chosen": [*before, chosen], "rejected": [*before, rejected]},
    ):
        assert shown(record, schema=Schema(pairs=True)) == expected


@pytest.mark.parametrize(
    "messages", [[], turns("Q"), turns("Q", "A")[::-1], [*turns("Q"), *turns("Q", "A")], TOOL_CHAT[2:], "[Q"]
)
def test_a_chat_that_breaks_the_rules(messages):
    with pytest.raises(BrokenRecord, match="line 1: "):
        handled("OpenAI", {"messages": messages})


@pytest.mark.parametrize("text", ["{prompt: q}", "[]", '{"messages": "m"}', '{"prompt": 1}', '{"tags": {"role": "r"}}'])
def test_bad_map_keys(text):
    with pytest.raises(ConfigError, match="--map-keys"):
        Schema.from_flags("AlpacaStyleInstructionHandler", text, False)


@pytest.mark.parametrize(
    "handler, pairs, record",
    [
        (None, False, {"Question": "Q", "Answer": "A"}),
        (None, True, {"Question": "Q", "Better": "A", "Worse": "B"}),
        ("OpenAIInstructionHandler", False, {"Chat": turns("Q", "A")}),
        ("SharegptStylePairwiseHandler", True, {"Chat": turns("Q"), "Better": "A", "Worse": "B"}),
    ],
)
def test_the_error_for_unknown_columns_shows_a_mapping_that_reads_them(handler, pairs, record):
    with pytest.raises(BrokenRecord, match="--map-keys, as in") as error:
        Schema.from_flags(handler, None, pairs).parse(record)
    roles = json.loads(str(error.value).rpartition("as in ")[2].strip("'"))
    mapping = dict(zip(roles, record, strict=True))
    assert not Schema.from_flags(handler, json.dumps(mapping), pairs).parse(record).unused
    with pytest.raises(ConfigError, match="write the role before its column"):
        Schema.from_flags(handler, json.dumps(dict(zip(record, roles, strict=True))), pairs)
