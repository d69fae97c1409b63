//! What `python/science.py` has recorded.

use serde_json::Value;

/// The records that have this key.
pub fn records(key: &str) -> Vec<Value> {
    let lines = include_str!("../python/science.jsonl").lines();
    lines
        .map(|it| serde_json::from_str::<Value>(it).expect("it is JSON"))
        .filter(|it| it.get(key).is_some())
        .collect()
}
