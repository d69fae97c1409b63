//! A tensor's values as text, laid out as PyTorch lays them out.

use num_complex::Complex32;

use super::Tensor;
use crate::{DType, Result, autograd::no_grad};

/// Of a tensor with more elements, only the edges are shown.
const MOST_SHOWN: usize = 1000;
const EDGE: usize = 3;
const LINE_WIDTH: usize = 80;
const OPENING: &str = "tensor(";

/// The texts of some floats, all in one notation, and the width to which they are padded.
fn float_texts(values: &[f64]) -> (Vec<String>, usize) {
    let telling = || values.iter().filter(|it| it.is_finite() && **it != 0.0);
    let largest = telling().fold(0.0, |most, it| it.abs().max(most));
    let smallest = telling().fold(f64::INFINITY, |least, it| it.abs().min(least));
    let is_scientific = largest / smallest > 1000.0 || largest > 1e8 || smallest < 1e-4;
    let are_whole = telling().all(|it| it.fract() == 0.0);
    let text = |value: &f64| match value {
        _ if !value.is_finite() => value.to_string().to_ascii_lowercase(),
        _ if is_scientific => {
            let text = format!("{value:.4e}");
            let (digits, exponent) = text.split_once('e').unwrap_or_default();
            format!("{digits}e{:+03}", exponent.parse::<i32>().unwrap_or_default())
        }
        _ if are_whole => format!("{value:.0}."),
        _ => format!("{value:.4}"),
    };
    (values.iter().map(text).collect(), telling().map(|it| text(it).len()).max().unwrap_or(1))
}

/// The text of each element, and the width that a line sets aside for one.
async fn element_texts(tensor: &Tensor) -> Result<(Vec<String>, usize)> {
    let padded = |(texts, width): (Vec<String>, usize)| {
        (texts.iter().map(|it| format!("{it:>width$}")).collect(), width)
    };
    let plain = |texts: Vec<String>| {
        let width = texts.iter().map(String::len).max().unwrap_or(1);
        padded((texts, width))
    };
    Ok(match tensor.dtype() {
        DType::Bool => plain(
            tensor
                .to_vec()
                .await?
                .iter()
                .map(|&it| if it { "True" } else { "False" }.into())
                .collect(),
        ),
        DType::C64 => {
            let values: Vec<Complex32> = tensor.to_vec().await?;
            let part = |of: fn(&Complex32) -> f32| {
                float_texts(&values.iter().map(|it| of(it).into()).collect::<Vec<_>>())
            };
            let ((real, width), (imag, imag_width)): ((Vec<String>, _), _) =
                (padded(part(|it| it.re)), part(|it| it.im));
            let joined = |(real, imag): (&String, &String)| {
                format!("{real}{}{imag}j", if imag.starts_with('-') { "" } else { "+" })
            };
            (real.iter().zip(&imag).map(joined).collect(), width + imag_width + 1)
        }
        dtype if dtype.is_float() => padded(float_texts(&tensor.to_vec().await?)),
        _ => plain(tensor.to_vec::<i64>().await?.iter().map(i64::to_string).collect()),
    })
}

/// The elements that are shown, in nested brackets.
struct Sheet<'a> {
    texts: std::slice::Iter<'a, String>,
    width: usize,
    shows_edges: bool,
}

impl Sheet<'_> {
    fn nested(&mut self, shape: &[usize], indent: usize) -> String {
        let Some((&size, inner)) = shape.split_first() else {
            return self.texts.next().cloned().unwrap_or_default();
        };
        let is_cut = self.shows_edges && size > 2 * EDGE;
        let shown = if is_cut { 2 * EDGE } else { size };
        let mut items: Vec<_> = (0..shown).map(|_| self.nested(inner, indent + 1)).collect();
        if is_cut {
            items.insert(EDGE, if inner.is_empty() { " ..." } else { "..." }.into());
        }
        let in_a_line =
            if inner.is_empty() { LINE_WIDTH.saturating_sub(indent) / (self.width + 2) } else { 1 };
        let lines: Vec<_> = items.chunks(in_a_line.max(1)).map(|it| it.join(", ")).collect();
        format!(
            "[{}]",
            lines.join(&format!(",{}{}", "\n".repeat(inner.len().max(1)), " ".repeat(indent + 1)))
        )
    }
}

impl Tensor {
    /// Its values as PyTorch prints them. Of more than 1,000 elements it reads only those at the edges.
    ///
    /// ```
    /// # use coracle::{Device, Tensor};
    /// # pollster::block_on(async {
    /// let x = Tensor::from_slice(&[1.5f32, -2., 30., 4.], [2, 2], &Device::cpu())?;
    /// assert_eq!(x.to_text().await?, "tensor([[ 1.5000, -2.0000],\n        [30.0000,  4.0000]])");
    /// # Ok::<(), coracle::Error>(()) }).unwrap();
    /// ```
    pub async fn to_text(&self) -> Result<String> {
        let (shape, shows_edges) = (self.shape(), self.numel() > MOST_SHOWN);
        let mut cut = (0..self.ndim()).filter(|&axis| shows_edges && shape[axis] > 2 * EDGE);
        let shown = no_grad(|| {
            cut.try_fold(self.clone(), |it, axis| {
                Self::cat(
                    &[0, shape[axis] - EDGE].map(|start| it.sliced(axis, start, EDGE, 1)),
                    axis as isize,
                )
            })
        })?;
        let (texts, width) = element_texts(&shown).await?;
        let values = Sheet { texts: texts.iter(), width, shows_edges }.nested(shape, OPENING.len());
        let mut text = format!("{OPENING}{}", if texts.is_empty() { "[]" } else { &values });

        let is_usual = matches!(self.dtype(), DType::F32 | DType::C64 | DType::I64 | DType::Bool);
        let sizes = shape.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
        let notes = [
            (texts.is_empty() && shape.len() != 1).then(|| format!("size=({sizes})")),
            (!is_usual).then(|| format!("dtype={}", self.dtype())),
            self.requires_grad().then(|| "requires_grad=True".into()),
        ];
        for note in notes.iter().flatten() {
            let fits = text.lines().last().unwrap_or_default().len() + note.len() + 4 <= LINE_WIDTH;
            text += &if fits {
                format!(", {note}")
            } else {
                format!(",\n{}{note}", " ".repeat(OPENING.len()))
            };
        }
        Ok(text + ")")
    }
}
