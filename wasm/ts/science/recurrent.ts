import * as check from "../check.js";
import { Recurrent, type RecurrentOptions } from "../nn/recurrent.js";
import type { Tensor } from "../tensor.js";

type Three = [Tensor, Tensor, Tensor];

/** A layer whose state is the hidden one alone. */
export abstract class WithoutCell extends Recurrent<[Tensor]> {
  /** The last layer's output at every step, and the state [layers * directions, batch, width] after the last. */
  run(input: Tensor, state?: Tensor): [output: Tensor, state: Tensor] {
    const [output, [end]] = this.walk(input, [state]);
    return [output, end];
  }
}

/** PyTorch's `GRU`. */
export class GRU extends WithoutCell {
  constructor(inputs: number, width: number, options: RecurrentOptions = {}) {
    super("GRU", 3, inputs, width, options);
  }

  protected advance(ofInput: Tensor, ofHidden: Tensor, [hidden]: [Tensor]): [Tensor] {
    const [reset, update, fresh] = ofInput.chunk(3, -1) as Three;
    const [ownReset, ownUpdate, ownFresh] = ofHidden.chunk(3, -1) as Three;
    const candidate = reset.add(ownReset).sigmoid().mul(ownFresh).add(fresh).tanh();
    return [hidden.sub(candidate).mul(update.add(ownUpdate).sigmoid()).add(candidate)];
  }
}

/** PyTorch's `RNN`. */
export class RNN extends WithoutCell {
  readonly nonlinearity: "tanh" | "relu";

  constructor(
    inputs: number,
    width: number,
    options: RecurrentOptions & { nonlinearity?: "tanh" | "relu" } = {},
  ) {
    const { nonlinearity = "tanh", ...rest } = options;
    check.oneOf("RNN: nonlinearity", nonlinearity, ["tanh", "relu"]);
    super("RNN", 1, inputs, width, rest);
    this.nonlinearity = nonlinearity;
  }

  protected advance(ofInput: Tensor, ofHidden: Tensor): [Tensor] {
    return [ofHidden.add(ofInput)[this.nonlinearity]()];
  }
}
