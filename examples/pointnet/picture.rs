//! Draws clouds with their sampled points and predictions.

use std::fmt::Write;

use crate::shapes::NAMES;

const COLUMNS: usize = 4;
const CELL: usize = 200;
/// The radius and colour of all points, and of the centres of each level.
const STYLES: [(f32, &str); 3] = [(1.3, "silver"), (2.2, "steelblue"), (3.6, "darkorange")];

/// `levels` has the coordinates of the points and of each level's centres, cloud after cloud.
pub fn svg(levels: &[Vec<f32>; 3], labels: &[i32], predictions: &[i32]) -> String {
    let (width, height) = (COLUMNS * CELL, labels.len().div_ceil(COLUMNS) * CELL + 30);
    let mut text = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13" text-anchor="middle" style="background: white">
<text x="{}" y="20">Held-out clouds: all points in grey, and the centres of the two levels in blue and orange</text>
"#,
        width / 2
    );
    for (cloud, (&label, &prediction)) in labels.iter().zip(predictions).enumerate() {
        let (x, y) = (cloud % COLUMNS * CELL + CELL / 2, cloud / COLUMNS * CELL + CELL / 2 + 20);
        let _ = writeln!(text, r#"<g transform="translate({x} {y})">"#);
        for (level, (radius, colour)) in levels.iter().zip(STYLES) {
            let len = level.len() / labels.len();
            for point in level[cloud * len..][..len].chunks(3) {
                let (x, y) = (62.0 * point[0], -62.0 * point[1]);
                let _ = write!(
                    text,
                    r#"<circle cx="{x:.1}" cy="{y:.1}" r="{radius}" fill="{colour}"/>"#
                );
            }
        }
        let [predicted, truth] = [prediction, label].map(|it| NAMES[it as usize]);
        let (colour, remark) = if label == prediction {
            ("black", String::new())
        } else {
            ("crimson", format!(", but a {truth}"))
        };
        let _ = writeln!(text, r#"<text y="96" fill="{colour}">{predicted}{remark}</text></g>"#);
    }
    text + "</svg>\n"
}
