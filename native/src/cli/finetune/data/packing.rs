//! Puts short examples end to end, so that a batch has little padding.

use std::collections::BTreeSet;

use super::Example;

/// Each goes, from the longest down, into the fullest row that has room. A row has at most so many tokens.
pub fn pack(mut examples: Vec<Example>, capacity: usize) -> Vec<Example> {
    examples.sort_by_key(|it| std::cmp::Reverse(it.tokens.len()));
    // The room that each row has left, with its number.
    let (mut rows, mut rooms) = (Vec::<Example>::new(), BTreeSet::new());
    for Example { mut tokens, .. } in examples {
        let (room, at) = rooms.range((tokens.len(), 0)..).next().copied().unwrap_or_else(|| {
            rows.push(Example::new(Vec::new()));
            (capacity, rows.len() - 1)
        });
        rooms.remove(&(room, at));
        rooms.insert((room - tokens.len(), at));
        // Nothing predicts the first token of an example.
        tokens[0].1 = false;
        let row = &mut rows[at];
        row.starts.push(row.tokens.len());
        row.tokens.extend(tokens);
    }
    rows
}
