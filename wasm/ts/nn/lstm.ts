import type { Tensor } from "../tensor.js";
import { type Four, Recurrent, type RecurrentOptions } from "./recurrent.js";

export type LSTMOptions = RecurrentOptions;

/** PyTorch's `h` and `c`. Both are [layers * directions, batch, width]. */
export type LSTMState = [hidden: Tensor, cell: Tensor];

/** PyTorch's `LSTM`. */
export class LSTM extends Recurrent<LSTMState> {
  constructor(inputs: number, width: number, options: LSTMOptions = {}) {
    super("LSTM", 4, inputs, width, options);
  }

  protected advance(ofInput: Tensor, ofHidden: Tensor, state: LSTMState): LSTMState {
    const [input, forget, candidate, output] = ofHidden.add(ofInput).chunk(4, -1) as Four<Tensor>;
    const cell = forget.sigmoid().mul(state[1]).add(input.sigmoid().mul(candidate.tanh()));
    return [output.sigmoid().mul(cell.tanh()), cell];
  }

  /** The last layer's output at every step, and the state after the last. */
  run(input: Tensor, state?: LSTMState): [Tensor, LSTMState] {
    return this.walk(input, [state?.[0], state?.[1]]);
  }
}
