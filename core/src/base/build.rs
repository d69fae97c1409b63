//! What a build has. Every visitor of a page downloads all of its code, so a browser does without most of what only
//! makes things faster or smaller. The results are the same.

pub(crate) const IS_NATIVE: bool = cfg!(not(target_arch = "wasm32"));

/// Whether it has the kernels that language models gain by, such as attention to pages of keys.
pub(crate) const SERVES_MODELS: bool = IS_NATIVE || cfg!(feature = "models");

/// Whether it computes in these types. Any build can hold their elements, and move them about.
pub(crate) const HAS_F64: bool = cfg!(feature = "f64");
pub(crate) const HAS_COMPLEX: bool = cfg!(feature = "complex");
