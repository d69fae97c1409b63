//! Chat templates give transformers' text, and the assistant's part of it is found.

use std::{fs, path::PathBuf};

use coracle::models::{Chat, Message, Tokenizer};
use coracle_native::{Folder, Wait};
use coracle_tests::{
    harness::{Need, Outcome, Suite, assert_refused, llama_source, run_python},
    tiny::Tiny,
};
use serde_json::{Value, json};
use tempfile::TempDir;

pub fn register(suite: &mut Suite) {
    suite.add(&[], the_text_is_that_of_transformers);
    suite.add(&[Need::Python, Need::LlamaSource], so_is_that_of_the_published_templates);
    suite.add(&[], every_key_of_a_message_reaches_the_template);
    suite.add(&[], turns_with_tool_calls_and_reasoning_are_found);
    suite.add(&[], the_token_that_ends_a_turn_is_found);
    suite.add(&[], a_template_cannot_take_all_memory_or_time);
}

/// A tokenizer of single bytes, and some special tokens.
struct Model(TempDir);

impl Model {
    fn new() -> Outcome<Self> {
        Ok(Self(Tiny::named("llama2").write()?))
    }

    fn with(&self, template: &str) -> Outcome<Tokenizer> {
        let config = json!({
            "bos_token": "<s>",
            "eos_token": "</s>",
            "extra_special_tokens": ["<|end|>", "<|user|>", "<|over|>"],
            "chat_template": template,
        });
        fs::write(self.0.path().join("tokenizer_config.json"), config.to_string())?;
        Ok(Tokenizer::load(&Folder::new(self.0.path())).wait()?)
    }
}

/// What the assistant says, with `#` for a special token.
fn said(tokenizer: &Tokenizer, chat: &Chat) -> Outcome<String> {
    let tokens = tokenizer.encode_example(chat)?.into_iter().filter(|it| it.1);
    Ok(String::from_utf8(tokens.map(|it| it.0.try_into().unwrap_or(b'#')).collect())?)
}

fn the_text_is_that_of_transformers() -> Outcome {
    let (model, mut lines) = (Model::new()?, include_str!("../python/templates.jsonl").lines());
    let chat: Chat = serde_json::from_str(lines.next().ok_or("it is empty")?)?;
    let mut faults = Vec::new();
    for line in lines {
        let case: Value = serde_json::from_str(line)?;
        let tokenizer = model.with(case["template"].as_str().ok_or(line)?)?;
        let tokenizer = tokenizer.with_template_time(case["time"].as_i64().ok_or(line)?);
        let text = tokenizer.render(&chat, false).unwrap_or_else(|error| error.to_string());
        if text != case["text"] {
            faults.push(format!(
                "{}\ngives {}\n  not {}",
                case["template"],
                json!(text),
                case["text"]
            ));
        } else if case["said"].is_string() {
            assert_eq!(said(&tokenizer, &chat)?, case["said"]);
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n\n"));
    Ok(())
}

fn so_is_that_of_the_published_templates() -> Outcome {
    let files = [
        "HuggingFaceTB-SmolLM3-3B",
        "LFM2.5-Instruct",
        "Qwen-Qwen3-0.6B",
        "Qwen3.5-4B",
        "google-gemma-4-31B-it",
        "ibm-granite-granite-3.3-2B-Instruct",
        "microsoft-Phi-3.5-mini-instruct",
        "mistralai-Ministral-3-14B-Reasoning-2512",
        "openai-gpt-oss-120b",
    ]
    .map(|it| llama_source().join(format!("models/templates/{it}.jinja")));
    let printed = String::from_utf8(run_python(
        "published_templates.py",
        &files.each_ref().map(PathBuf::as_path),
    )?)?;
    assert_eq!(printed.lines().count(), 3 * files.len());
    for line in printed.lines() {
        let (file, chat, wanted): (PathBuf, Chat, String) = serde_json::from_str(line)?;
        let template = fs::read_to_string(&file)?;
        let tokenizer = Model::new()?
            .with(&format!("{{% macro strftime_now(it) %}}today{{% endmacro %}}{template}"))?;
        assert_eq!(
            tokenizer.render(&chat, true).unwrap_or_else(|error| error.to_string()),
            wanted,
            "{file:?}"
        );
    }
    Ok(())
}

fn every_key_of_a_message_reaches_the_template() -> Outcome {
    let tokenizer = Model::new()?.with("{{ messages | tojson }} {{ tools }} {{ thinks }}")?;
    let mut parsed: Message =
        serde_json::from_str(r#"{"z": {"b": null, "a": 1}, "role": "assistant", "name": null}"#)?;
    assert_eq!(serde_json::to_string(&parsed)?, r#"{"z":{"b":null,"a":1},"role":"assistant"}"#);
    parsed.content.push('a');
    let built = Message::tool("b").with("id", 1).with("id", [2]).with("gone", None::<u8>);
    let chat = Chat::new([parsed, built]).with("tools", ["t"]).with("thinks", false);
    assert_eq!(
        tokenizer.render(&chat, true)?,
        r#"[{"z": {"b": null, "a": 1}, "role": "assistant", "content": "a"}, {"role": "tool", "content": "b", "id": [2]}] ['t'] False"#
    );
    let packed = r#"{"messages": [], "tools": "[{\"b\": 1, \"a\": 2}]", "documents": null}"#;
    assert_eq!(tokenizer.render(&serde_json::from_str(packed)?, true)?, "[] [{'b': 1, 'a': 2}] ");
    assert_eq!(serde_json::from_value::<Message>(json!(Message::user("a")))?.content, "a");
    Ok(())
}

fn turns_with_tool_calls_and_reasoning_are_found() -> Outcome {
    let call = |content| Message::assistant(content).with("calls", ["f"]).with("thought", "hm");
    let messages = [
        Message::user("f"),
        call(""),
        Message::tool("f"),
        call("ok"),
        Message::user("ok"),
        Message::assistant("ok").with("thought", "so"),
    ];
    let (model, chat) = (Model::new()?, Chat::new(messages));
    let template = |thinks: &str, asks: &str, last: &str| {
        format!(
            "{{% for m in messages %}}{{{{ 'A:' if m.role == 'assistant' else '<|user|>' }}}}\
             {{% if m.thought and {thinks} %}}({{{{ m.thought }}}}){{% endif %}}{{{{ m.content }}}}\
             {{{{ m.calls }}}}<|end|>{{% endfor %}}{{{{ '{asks}' if add_generation_prompt else '{last}' }}}}"
        )
    };
    for (template, want) in [
        (template("true", "A:", ""), "(hm)['f']#(hm)ok['f']#(so)ok#"),
        // As Qwen3's does, it shows only the last turn's reasoning.
        (template("loop.last", "A:", ""), "['f']#ok['f']#(so)ok#"),
        // As DeepSeek's does, its prompt opens the reasoning.
        (template("false", "A:(", ""), "['f']#ok['f']#ok#"),
        // As Phi-3's does, it ends a chat with a token that starts as the next turn's would.
        (template("true", "A:", "<|over|>"), "(hm)['f']#(hm)ok['f']#(so)ok##"),
    ] {
        assert_eq!(said(&model.with(&template)?, &chat)?, want, "{template}");
    }
    Ok(())
}

fn the_token_that_ends_a_turn_is_found() -> Outcome {
    let model = Model::new()?;
    for (mark, want) in [
        ("<|end|>\n", Some("<|end|>")),
        (" <|end|></s>", Some("<|end|>")),
        (" $\n", Some("$")),
        ("\n", None),
        (" END", None),
    ] {
        let tokenizer = model
            .with(&format!("{{% for m in messages %}}{{{{ m.content }}}}{mark}{{% endfor %}}"))?;
        let want = want.map(|it| tokenizer.encode(it)).transpose()?;
        assert_eq!(tokenizer.turn_end_token().map(|it| vec![it]), want, "{mark}");
    }
    Ok(())
}

fn a_template_cannot_take_all_memory_or_time() -> Outcome {
    let model = Model::new()?;
    let doubles_a_list = "{% set n = namespace(a=[1]) %}{% for _ in range(60) %}\
                          {% set n.a = n.a + n.a %}{% endfor %}";
    for (template, cause) in [
        ("{{ 'a'.center(10 ** 12) }}", "fuel"),
        ("{{ 'a\nb' | indent(10 ** 12) }}", "fuel"),
        ("{{ [1] | tojson(indent=10 ** 12) }}", "fuel"),
        ("{{ '%*s' % (10 ** 12, 'a') }}", "fuel"),
        ("{{ '{:0999999999999,}'.format(1) }}", "fuel"),
        (doubles_a_list, "fuel"),
        ("{% set r = range(100000) %}{% for a in r %}{{ r[99999] }}{% endfor %}", "fuel"),
        ("{{ ('%(a).0s' * 1000000) % {'a': 'x' * 10000000} }}", "fuel"),
        ("{{ ('{0!s:.0}' * 1000000).format('x' * 10000000) }}", "fuel"),
        ("{{ missing[0] }}", "undefined"),
        ("{{ '%s %s' % 1 }}", "too few"),
        ("{{ '%s' % (1, 2) }}", "too many"),
        ("{{ '%d' % 'a' }}", "does not fit"),
        ("{{ '{a}'.format(b=1) }}", "lacks"),
        ("{{ '{'.format() }}", "braces"),
        ("\n{{ 'a' + 1 }}", "default:2"),
        ("{{ 1 + }}", "syntax error"),
        ("{% set n = namespace() %}{% set n.a = n %}{{ n | tojson }}", "too large"),
        ("{{ 1 | wordwrap }}", "wordwrap"),
        ("{% if %}", "syntax error"),
        ("{{ raise_exception('no system role') }}", "no system role"),
    ] {
        let prompt = model.with(template)?.encode_chat(&[Message::user("a")]);
        assert_refused(prompt, &["chat template failed", cause]);
    }
    Ok(())
}
