//! Draws the loss.

const WIDTH: f32 = 640.0;
const HEIGHT: f32 = 320.0;
const SMOOTHING_STEPS: usize = 50;

/// The loss of each step, under its moving average.
pub fn svg(losses: &[f32]) -> String {
    let top = losses.iter().copied().filter(|it| it.is_finite()).fold(0.5, f32::max);
    let (x, y) = (
        |step: usize| step as f32 / losses.len().max(1) as f32 * WIDTH,
        |loss: f32| HEIGHT * (1.0 - loss / top),
    );
    let curve = |window: usize, style: &str| {
        let recent =
            (1..=losses.len()).map(|step| (step, &losses[step.saturating_sub(window)..step]));
        let means = recent.map(|(step, it)| (step, it.iter().sum::<f32>() / it.len() as f32));
        let points: String = means
            .filter(|(_, it)| it.is_finite())
            .map(|(step, it)| format!("{:.1},{:.1} ", x(step), y(it)))
            .collect();
        format!(r#"<polyline points="{points}" fill="none" {style}/>"#)
    };
    let mut parts = Vec::new();
    for tick in 0..=4 {
        let (loss, step) = (top * tick as f32 / 4.0, losses.len() * tick / 4);
        parts.push(format!(r#"<path d="M0 {}h{WIDTH}" stroke="gainsboro"/>"#, y(loss)));
        parts.push(format!(
            r#"<text x="-8" y="{}" text-anchor="end">{loss:.2}</text>"#,
            y(loss) + 4.0
        ));
        parts.push(format!(
            r#"<text x="{}" y="{}" text-anchor="middle">{step}</text>"#,
            x(step),
            HEIGHT + 20.0
        ));
    }
    parts.push(curve(1, r#"stroke="lightsteelblue""#));
    parts.push(curve(SMOOTHING_STEPS, r#"stroke="midnightblue" stroke-width="2""#));
    let area = format!("-56 -40 {} {}", WIDTH + 88.0, HEIGHT + 76.0);
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="{area}" font-family="sans-serif" font-size="13" style="background: white">
<text y="-16" font-size="15">Training loss by step</text>
{}
</svg>
"#,
        parts.join("\n")
    )
}
