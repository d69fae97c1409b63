//! Chat templates, histories and streaming.

use coracle::models::{Conversation, Message, Tokenizer};
use coracle_native::{Folder, Wait};
use coracle_tests::{
    harness::{Outcome, Suite, assert_refused},
    tiny::Tiny,
};

pub fn register(suite: &mut Suite) {
    suite.add(&[], streaming_never_splits_a_character);
    suite.add(&[], templates_see_what_transformers_shows_them);
    suite.add(&[], old_turns_are_dropped_and_the_system_message_stays);
}

fn tokenizer() -> Outcome<Tokenizer> {
    Ok(Tokenizer::load(&Folder::new(Tiny::named("gpt2").write()?.path())).wait()?)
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
    std::fs::write(model.path().join("chat_template.jinja"), template)?;
    std::fs::write(
        model.path().join("special_tokens_map.json"),
        r#"{"bos_token": {"content": "^"}}"#,
    )?;
    let tokenizer = Tokenizer::load(&Folder::new(model.path())).wait()?;
    assert_eq!(tokenizer.decode(&tokenizer.encode_chat(&[Message::user(" hi ")])?)?, "^hi");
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
