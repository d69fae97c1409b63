// Each point adds a little light to its pixel.

@vertex
fn place(@location(0) position: vec2<f32>) -> @builtin(position) vec4<f32> {
    return vec4(position, 0.0, 1.0);
}

@fragment
fn glow() -> @location(0) vec4<f32> {
    return vec4(0.02, 0.09, 0.12, 0.0);
}
