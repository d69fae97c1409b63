//! Draws curves and points as SVG.

use coracle::{Result, Tensor};
use coracle_native::Wait;

const WIDTH: f64 = 640.0;
const HEIGHT: f64 = 320.0;

#[derive(Clone, Copy)]
#[allow(dead_code, reason = "each example uses some")]
pub enum Style {
    Line,
    Dashes,
    Dots,
}

/// Its name in the legend, how it is drawn and in which colour, and its x and y.
pub type Series<'a> = (&'a str, Style, &'a str, [&'a Tensor; 2]);

pub fn svg(title: &str, series: &[Series<'_>]) -> Result<String> {
    let read = |axis: usize| {
        series.iter().map(|it| it.3[axis].to_vec::<f64>().wait()).collect::<Result<Vec<_>>>()
    };
    let (xs, ys) = (read(0)?, read(1)?);
    let [(left, right), (low, high)] = [&xs, &ys].map(|all| {
        all.iter()
            .flatten()
            .fold((f64::MAX, f64::MIN), |(low, high), &it| (low.min(it), high.max(it)))
    });
    let text = |x: f64, y: f64, style: &str, words: &str| {
        format!("<text x='{x:.0}' y='{y:.0}' {style}>{words}</text>\n")
    };

    let mut body = text(0.0, -16.0, "font-size='15'", title);
    for share in [0.0, 0.25, 0.5, 0.75, 1.0] {
        let y = HEIGHT * (1.0 - share);
        body += &format!("<path d='M0 {y}h{WIDTH}' stroke='gainsboro'/>\n");
        body += &text(
            -8.0,
            y + 4.0,
            "text-anchor='end'",
            &format!("{:.2}", low + share * (high - low)),
        );
        body += &text(
            WIDTH * share,
            HEIGHT + 20.0,
            "text-anchor='middle'",
            &format!("{:.2}", left + share * (right - left)),
        );
    }
    let mut legend = 0.0;
    for ((name, style, colour, _), (xs, ys)) in series.iter().zip(xs.iter().zip(&ys)) {
        let place = |(x, y): (&f64, &f64)| {
            format!(
                "{:.1},{:.1}",
                WIDTH * (x - left) / (right - left),
                HEIGHT * (high - y) / (high - low)
            )
        };
        let points: Vec<_> = xs.iter().zip(ys).map(place).collect();
        let (path, stroke) = match style {
            Style::Line => (points.join("L"), "stroke-width='2'"),
            Style::Dashes => (points.join("L"), "stroke-dasharray='5 4'"),
            Style::Dots => (points.join("h0M") + "h0", "stroke-width='5' stroke-linecap='round'"),
        };
        body += &format!("<path d='M{path}' fill='none' stroke='{colour}' {stroke}/>\n");
        if !name.is_empty() {
            body += &text(legend, HEIGHT + 44.0, &format!("fill='{colour}'"), name);
            legend += 160.0;
        }
    }
    Ok(format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='-56 -40 728 420' font-family='sans-serif' font-size='13'>\n\
         <rect x='-56' y='-40' width='728' height='420' fill='white'/>\n{body}</svg>\n"
    ))
}
