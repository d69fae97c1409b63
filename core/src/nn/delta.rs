//! The gated delta rule (Yang, Kautz and Hatamizadeh, 2024): linear attention whose state is one matrix for each head.

use crate::{DType, Result, Tensor, autocast, base::require};

/// So many tokens are solved for together, by matrix products.
const CHUNK: usize = 64;

/// The operands of the rule. For each token the state `S` decays, learns that the key means the value, and is asked:
///
/// ```text
/// S = exp(log_decay) * S
/// S = S + rate * keyᵀ (value - key S)
/// result = query S
/// ```
#[derive(Clone, Debug)]
pub struct GatedDelta {
    /// [batch, heads, tokens, key size]
    pub query: Tensor,
    /// The same.
    pub key: Tensor,
    /// [batch, heads, tokens, value size]
    pub value: Tensor,
    /// [batch, heads, tokens], and not positive.
    pub log_decay: Tensor,
    /// The same, from 0 to 1.
    pub rate: Tensor,
}

impl GatedDelta {
    /// Goes on from `state` [batch, heads, key size, value size], which is zeros at the start of a sequence. It gives a
    /// result like the values, and the new state. It works in f32, whatever [`autocast`] says.
    pub fn forward(&self, state: &Tensor) -> Result<[Tensor; 2]> {
        let fits = match (self.key.shape(), self.value.shape()) {
            (&[batch, heads, tokens @ (1..), size], [rows @ .., width]) => {
                (self.query.shape() == self.key.shape()
                    && state.shape() == [batch, heads, size, *width])
                    && [rows, self.log_decay.shape(), self.rate.shape()]
                        .iter()
                        .all(|it| *it == [batch, heads, tokens])
            }
            _ => false,
        };
        require!(
            fits,
            "GatedDelta",
            "the shapes of {self:?} and the state {state:?} do not fit together"
        );
        let wide = self.map(&|it| it.to_dtype(DType::F32))?;
        autocast(DType::F32, || {
            if self.key.shape()[2] == 1 { wide.step(state) } else { wide.in_chunks(state) }
        })
    }

    fn map(&self, change: &dyn Fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        let Self { query, key, value, log_decay, rate } = self;
        Ok(Self {
            query: change(query)?,
            key: change(key)?,
            value: change(value)?,
            log_decay: change(log_decay)?,
            rate: change(rate)?,
        })
    }

    fn step(&self, state: &Tensor) -> Result<[Tensor; 2]> {
        let decay = self.log_decay.unsqueeze(-1)?.exp()?;
        let error =
            self.value.sub(self.key.matmul(state)?.mul(&decay)?)?.mul(self.rate.unsqueeze(-1)?)?;
        let state = state.mul(decay)?.add(self.key.transpose(-2, -1)?.mul(error)?)?;
        Ok([self.query.matmul(&state)?, state])
    }

    fn in_chunks(&self, state: &Tensor) -> Result<[Tensor; 2]> {
        let tokens = self.key.shape()[2];
        let size = tokens.next_power_of_two().min(CHUNK);
        // A token of zeros leaves the state as it is. The operands become [batch, heads, chunks, size, ..].
        let Self { query, key, value, log_decay, rate } = self.map(&|it| {
            let mut shape = it.shape().to_vec();
            shape[2] = tokens.next_multiple_of(size) - tokens;
            Tensor::cat(&[it.clone(), Tensor::zeros(shape, DType::F32, it.device())?], 2)?
                .unflatten(2, (-1, size))
        })?;
        let (decayed, rate) = (log_decay.cumsum(-1)?.unsqueeze(-1)?, rate.unsqueeze(-1)?);
        // How much of what one token wrote is left at each later one. Differences of the sums above would cancel.
        let each = log_decay.unsqueeze(-1)?.expand([log_decay.shape(), &[size]].concat())?;
        let left = each.tril(-1)?.cumsum(-2)?.exp()?.tril(0)?;
        let overlap = |it: &Tensor| it.matmul(&key.transpose(-2, -1)?)?.mul(&left);
        // What a token writes depends on what those before it wrote, which is a triangular system.
        let solver = inverse_of_unit_lower(&overlap(&key)?.mul(&rate)?)?;
        let written = solver.matmul(&value.mul(&rate)?)?;
        let erased = solver.matmul(&key.mul(rate.mul(decayed.exp()?)?)?)?;
        let at_end = decayed.narrow(-2, -1, 1)?;
        let (asked, seen) = (query.mul(decayed.exp()?)?, overlap(&query)?);
        let (kept, lasting) = (at_end.exp()?, key.transpose(-2, -1)?.mul(left.narrow(-2, -1, 1)?)?);

        let (mut state, mut results) = (state.clone(), Vec::new());
        for chunk in 0..tokens.div_ceil(size) {
            let own = |all: &Tensor| all.select(2, chunk as isize);
            let new = own(&written)?.sub(own(&erased)?.matmul(&state)?)?;
            results.push(own(&asked)?.matmul(&state)?.add(own(&seen)?.matmul(&new)?)?);
            state = state.mul(own(&kept)?)?.add(own(&lasting)?.matmul(&new)?)?;
        }
        Ok([Tensor::cat(&results, 2)?.narrow(2, 0, tokens)?, state])
    }
}

/// The inverse of the identity plus what `matrix` has below its diagonal. Each round doubles the blocks on the diagonal that
/// are done. That is substitution by blocks, and as accurate.
fn inverse_of_unit_lower(matrix: &Tensor) -> Result<Tensor> {
    let size = matrix.size(-1)?;
    let places = Tensor::arange(size, matrix.device())?;
    let (row, column) = (places.unsqueeze(1)?, places.unsqueeze(0)?);
    let between_blocks = |round: u32| {
        let [row, column] = [&row, &column].map(|it| it.bitwise_right_shift(round));
        let row = row?;
        row.bitwise_and(1)?.eq(1)?.logical_and(&row.sub(1)?.eq(column?)?)?.where_cond(matrix, 0)
    };
    let first = row.eq(&column)?.to_dtype(DType::F32)?.sub(between_blocks(0)?)?;
    (1..size.ilog2()).try_fold(first, |done, round| {
        done.sub(done.matmul(&between_blocks(round)?)?.matmul(&done)?)
    })
}
