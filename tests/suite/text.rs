//! Tokenizers and the files beside them, histories and streaming.

use std::fs;

use coracle::models::{Chat, Conversation, Message, Tokenizer};
use coracle_native::{Folder, Wait};
use coracle_tests::{
    harness::{Outcome, Suite, assert_refused},
    tiny::Tiny,
};
use serde_json::{Value, json};

pub fn register(suite: &mut Suite) {
    suite.add(&[], side_files_count_as_in_transformers);
    suite.add(&[], settings_that_cannot_be_followed_are_named);
    suite.add(&[], a_corpus_has_the_tokens_of_the_whole);
    suite.add(&[], streaming_never_splits_a_character);
    suite.add(&[], templates_see_what_transformers_shows_them);
    suite.add(&[], old_turns_are_dropped_and_the_system_message_stays);
}

fn tokenizer() -> Outcome<Tokenizer> {
    Ok(Tokenizer::load(&Folder::new(Tiny::named("gpt2").write()?.path())).wait()?)
}

/// The first line of the record, and the cases.
fn recorded() -> Outcome<(Value, Vec<Value>)> {
    let lines = include_str!("../python/side_files.jsonl").lines().map(serde_json::from_str);
    let mut cases = lines.collect::<Result<Vec<Value>, _>>()?;
    Ok((cases.remove(0), cases))
}

fn load(stored: &Value, files: &Value) -> Outcome<coracle::Result<Tokenizer>> {
    let folder = tempfile::tempdir()?;
    fs::create_dir(folder.path().join("additional_chat_templates"))?;
    fs::write(folder.path().join("tokenizer.json"), stored.to_string())?;
    for (name, text) in files.as_object().ok_or("they are no files")? {
        fs::write(folder.path().join(name), text.as_str().ok_or("it is no text")?)?;
    }
    Ok(Tokenizer::load(&Folder::new(folder.path())).wait())
}

fn side_files_count_as_in_transformers() -> Outcome {
    let ((shared, cases), mut faults) = (recorded()?, Vec::new());
    let texts: Vec<String> = serde_json::from_value(shared["texts"].clone())?;
    for case in cases {
        let stored = &shared["stored"][case["stored"].as_str().ok_or("it names no file")?];
        let (tokenizer, mut got) = (load(stored, &case["files"])??, case.clone());
        for (at, text) in texts.iter().enumerate() {
            let tokens = tokenizer.encode(text)?;
            assert_eq!(tokenizer.encode_long(text)?, tokens);
            (got["tokens"][at], got["decoded"][at]) =
                (json!(tokens), json!(tokenizer.decode(&tokens)?));
            let mut stream = tokenizer.stream(&[]);
            let pieces = tokens.iter().map(|&it| stream.push(it)).collect::<Result<String, _>>()?;
            assert_eq!(pieces + &stream.finish()?, got["decoded"][at], "{}", case["files"]);
        }
        let chat = Chat::new([Message::user("ab")]);
        let chats =
            [chat.clone(), chat.with("tools", [0; 0])].map(|it| tokenizer.render(&it, false).ok());
        got["chats"] = json!(chats);
        faults.extend((got != case).then(|| format!("{got}\nis not\n{case}")));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n\n"));
    Ok(())
}

fn settings_that_cannot_be_followed_are_named() -> Outcome {
    let stored = &recorded()?.0["stored"]["bytes"];
    for (key, value) in [
        ("fast_tokenizer_files", json!(["tokenizer.4.0.json"])),
        ("truncation_side", json!("middle")),
        ("added_tokens_decoder", json!({ "one": "<s>" })),
        ("chat_template", json!(7)),
    ] {
        let files = json!({ "tokenizer_config.json": json!({ key: value }).to_string() });
        assert_refused(load(stored, &files)?, &[key, "tokenizer_config.json"]);
    }
    let processor = json!({ "chat_template.json": r#"{"chat_template": "ab"}"# });
    assert_eq!(load(stored, &processor)??.render(&Chat::default(), true)?, "ab");
    Ok(())
}

/// No piece starts with a space of its own, or ends with an end token.
fn a_corpus_has_the_tokens_of_the_whole() -> Outcome {
    let shared = recorded()?.0;
    let text = "ab Ab, é 12\n\n".repeat(6000) + &"a".repeat(70_001) + &" ".repeat(70_000) + "ab";
    for (name, class) in [("bytes", "GPT2"), ("pieces", "Llama"), ("bert", "Bert")] {
        let config =
            json!({ "tokenizer_class": format!("{class}Tokenizer"), "add_prefix_space": true });
        let files = json!({ "tokenizer_config.json": config.to_string() });
        let tokenizer = load(&shared["stored"][name], &files)??;
        assert!(tokenizer.encode_long(&text)? == tokenizer.encode(&text)?, "{name}");
    }
    Ok(())
}

fn streaming_never_splits_a_character() -> Outcome {
    let tokenizer = tokenizer()?;
    let mut stream = tokenizer.stream(&tokenizer.encode("ß")?);
    let tokens = tokenizer.encode("aé 船🛶é")?;
    let pieces = tokens[..tokens.len() - 1].iter().map(|&token| stream.push(token));
    let pieces = pieces.collect::<Result<Vec<_>, _>>()?;
    assert_eq!(pieces, ["a", "", "é", " ", "", "", "船", "", "", "", "🛶", ""]);
    assert_eq!(stream.finish()?, "\u{fffd}");
    Ok(())
}

fn templates_see_what_transformers_shows_them() -> Outcome {
    let model = Tiny::named("gpt2").write()?;
    let template = "{{ bos_token }}{% if tools is iterable and tools | length > 0 %}tools{% endif %}\r\n\
                    {{ messages[0].content.strip() if messages is iterable }}";
    fs::write(model.path().join("chat_template.jinja"), template)?;
    fs::write(model.path().join("special_tokens_map.json"), r#"{"bos_token": {"content": "^"}}"#)?;
    let tokenizer = Tokenizer::load(&Folder::new(model.path())).wait()?;
    assert_eq!(tokenizer.encode_chat(&[Message::user(" hi ")])?, b"^hi".map(u32::from));
    Ok(())
}

fn old_turns_are_dropped_and_the_system_message_stays() -> Outcome {
    let tokenizer = tokenizer()?;
    let mut chat = Conversation::default();
    chat.push(Message::system("s"));
    let ask = |chat: &mut Conversation, text| tokenizer.decode(&chat.ask(text, &tokenizer, 32, 4)?);
    assert_eq!(ask(&mut chat, "one")?, "S:s\nU:one\nA:");
    chat.push(Message::assistant("1"));
    assert_eq!(ask(&mut chat, "{{ 2 }}")?, "S:s\nU:one\nA:1\nU:{{ 2 }}\nA:");
    chat.push(Message::assistant("2"));
    assert_eq!(ask(&mut chat, "three")?, "S:s\nU:three\nA:");
    assert_refused(ask(&mut chat, "a message that no context here holds"), &["32", "shorten"]);
    assert_eq!(chat.messages().len(), 2);
    Ok(())
}
