//! Draws speed and traffic against the budget, as SVG.

use crate::speed::Point;

const WIDTH: f64 = 300.0;
const HEIGHT: f64 = 200.0;
const COLOURS: [&str; 3] = ["#0b62a4", "#777777", "#c4500a"];

fn text(x: f64, y: f64, anchor: &str, colour: &str, words: &str) -> String {
    format!("<text x='{x:.0}' y='{y:.0}' text-anchor='{anchor}' fill='{colour}'>{words}</text>\n")
}

fn panel(left: f64, title: &str, shares: &[f64], series: &[(&str, Vec<f64>)]) -> String {
    let highest = series.iter().flat_map(|it| &it.1).fold(1.0, |a, b| b.max(a));
    let unit = 10f64.powf((highest / 5.0).log10().floor());
    let step = (highest / 5.0 / unit).ceil() * unit;
    let y_of = |value: f64| HEIGHT * (1.0 - value / (5.0 * step));
    let mut svg = format!("<g transform='translate({left} 36)'>\n");
    svg += &text(WIDTH / 2.0, -16.0, "middle", "#000", title);
    svg +=
        &text(WIDTH / 2.0, HEIGHT + 36.0, "middle", "#000", "budget, in % of what the step wants");
    for value in (0..=5).map(|tick| f64::from(tick) * step) {
        svg += &format!("<path d='M0 {:.0}h{WIDTH}' stroke='#ddd'/>\n", y_of(value));
        svg += &text(-6.0, y_of(value) + 4.0, "end", "#000", &value.to_string());
    }
    for share in shares {
        svg += &text(WIDTH * share, HEIGHT + 16.0, "middle", "#000", &(100.0 * share).to_string());
    }
    for (at, ((name, values), colour)) in series.iter().zip(COLOURS).enumerate() {
        let points =
            shares.iter().zip(values).map(|(x, y)| format!("{:.0},{:.0} ", WIDTH * x, y_of(*y)));
        let points: String = points.collect();
        svg += &format!(
            "<polyline points='{points}' fill='none' stroke='{colour}' stroke-width='2'/>\n"
        );
        svg += &text(WIDTH, 16.0 * (at + 1) as f64, "end", colour, name);
    }
    svg + "</g>\n"
}

pub fn svg(points: &[Point]) -> String {
    let column = |value: &dyn Fn(&Point) -> f64| points.iter().map(value).collect::<Vec<_>>();
    let (shares, speeds) =
        (column(&|it| it.share), column(&|it| 100.0 * points[0].seconds / it.seconds));
    let traffic = |at: usize| column(&|it| (it.traffic[at] >> 20) as f64);
    let moved =
        [("coracle", traffic(0)), ("lower bound", traffic(1)), ("LRU, simulated", traffic(2))];
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 760 290' font-family='sans-serif' \
         font-size='12'>\n<rect width='760' height='290' fill='#fff'/>\n{}{}</svg>\n",
        panel(50.0, "Speed, in % of the unpaged step", &shares, &[("", speeds)]),
        panel(430.0, "MiB moved in a step", &shares, &moved),
    )
}
