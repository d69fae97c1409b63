// Stands in for attention_extras.wgsl where there are none.

alias Extras = u32;

fn extras_of(query: u32) -> Extras { return 0u; }
fn is_masked(extras: Extras, key: u32) -> bool { return false; }
fn adjusted(extras: Extras, key: u32, score: f32) -> f32 { return score; }
fn kept(extras: Extras, key: u32) -> f32 { return 1.0; }
fn finished(query: u32, part: u32, highest: f32, total: f32) -> vec3<f32> { return vec3(highest, total, 1.0); }
