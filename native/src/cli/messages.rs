//! Messages in OpenAI's form, which a model must see alike in training and in serving.

use serde_json::Value;

/// That form has a call's arguments as JSON in a string, and templates expect an object.
pub fn unpack_calls(message: &mut Value) {
    for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
        if let Some(arguments) = call.pointer_mut("/function/arguments")
            && let Some(Ok(object @ Value::Object(_))) =
                arguments.as_str().map(serde_json::from_str)
        {
            *arguments = object;
        }
    }
}
