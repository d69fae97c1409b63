//! The wasm behind `check.html`, which is `coracle check` in a page.

fn main() {
    #[cfg(not(target_arch = "wasm32"))]
    eprintln!("This is for a browser; see `cargo xtask web --serve`, or run `coracle check`.");
}

#[cfg(target_arch = "wasm32")]
mod page {
    use coracle::{DeviceOptions, check::Check};
    use wasm_bindgen::prelude::*;

    /// Calls `on_line` with each line of the report, and gives the number of failures.
    #[wasm_bindgen]
    pub async fn check(
        device: &str,
        only: &str,
        on_line: &js_sys::Function,
    ) -> Result<usize, JsError> {
        // Otherwise a panic would be a trap, which has no message.
        std::panic::set_hook(Box::new(|panic| wasm_bindgen::throw_str(&panic.to_string())));
        let check = Check::new(DeviceOptions::new(device.parse()?)).only(only);
        let report = check.run(|line| drop(on_line.call1(&JsValue::NULL, &line.into()))).await?;
        Ok(report.failed)
    }
}
