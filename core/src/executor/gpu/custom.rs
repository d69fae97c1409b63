//! Compiles a user's kernel so that a mistake does the device no harm, and says where it is.

use super::{
    Context, Gpu,
    kernels::{Candidate, shader_for},
};
use crate::{
    Error, ErrorKind, Result,
    ir::{
        graph::CustomKernel,
        program::{Dispatch, Kernel},
    },
};

impl Gpu {
    pub(super) async fn vet(&mut self, dispatch: &Dispatch) -> Result<()> {
        let Kernel::Custom(custom) = &dispatch.kernel else { return Ok(()) };
        let shader = shader_for(dispatch, Candidate::Plain, &self.abilities)?;
        let built = self.pipelines.try_get(&self.context, &shader.variant, &shader.writable).await;
        let Err(refusal) = built else { return Ok(()) };
        self.context.check()?;
        let kernel = &custom.call.kernel;
        Err(match diagnose(&self.context, &shader.variant.source()).await {
            Some((places, message)) => {
                let skipped = shader.variant.directives.len();
                mistake(
                    kernel,
                    &places.iter().map(|it| it.saturating_sub(skipped)).collect::<Vec<_>>(),
                    message,
                )
            }
            None => kernel.error(format_args!("this device cannot run it: {refusal}")),
        })
    }
}

/// `places` are bytes of the module, which starts with the user's text. The most telling is first.
fn mistake(kernel: &CustomKernel, places: &[usize], mut message: String) -> Error {
    let wgsl = &kernel.wgsl;
    let entry = if kernel.threads.is_some() { "fn item" } else { "fn element" };
    let at = match places.iter().find(|&&it| it < wgsl.len()) {
        Some(&at) => at,
        // The first words after their text were not expected.
        None if places.iter().any(|it| it - wgsl.len() <= "\nstruct CoracleParams {".len()) => {
            message = "it ends too early; a bracket or a semicolon is missing".into();
            wgsl.trim_end().len()
        }
        None => {
            let signature = match kernel.threads {
                Some(_) => "(thread: u32)".into(),
                None => format!("(index: u32) -> {}", kernel.result),
            };
            message += &format!(
                "; it must define `{entry}{signature}`, and neither `main` nor the inputs' functions, \
                 and no input may have a name that WGSL reserves"
            );
            wgsl.find(entry).unwrap_or(0)
        }
    };
    let before = wgsl.get(..at).unwrap_or(wgsl);
    let column = before.chars().rev().take_while(|&it| it != '\n').count() + 1;
    let line = before.bytes().filter(|&it| it == b'\n').count() + 1;
    ErrorKind::Shader { op: kernel.name.clone(), line, column, message }.into()
}

/// wgpu would name only the function that has a mistake of types, where naga knows the expression.
#[cfg(not(target_arch = "wasm32"))]
async fn diagnose(_: &Context, source: &str) -> Option<(Vec<usize>, String)> {
    use wgpu::naga::{
        Span,
        front::wgsl::parse_str,
        valid::{Capabilities, ValidationFlags, Validator},
    };

    let start = |span: Span| Some(span.to_range()?.start);
    let module = match parse_str(source) {
        Ok(module) => module,
        Err(error) => {
            let places = error.labels().filter_map(|(span, _)| start(span)).collect();
            return Some((places, error.message().into()));
        }
    };
    let error =
        Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module).err()?;
    let mut places: Vec<_> = error.spans().filter_map(|&(span, _)| start(span)).collect();
    places.reverse();
    let causes =
        std::iter::successors(Some(error.as_inner() as &dyn std::error::Error), |it| it.source());
    // The outer causes only number the function and the expression, and types come as naga's structs.
    let causes = causes.map(ToString::to_string).filter(|it| !it.ends_with(" is invalid"));
    let mut message = causes.collect::<Vec<_>>().join(": ");
    for (kind, name) in [("Float", "f32"), ("Uint", "u32"), ("Sint", "i32")] {
        let scalar = format!("Scalar {{ kind: {kind}, width: 4 }}");
        message = message.replace(&format!("Scalar({scalar})"), name).replace(&scalar, name);
    }
    if message.is_empty() {
        message = error.to_string();
    }
    Some((places, message))
}

#[cfg(target_arch = "wasm32")]
async fn diagnose(context: &Context, source: &str) -> Option<(Vec<usize>, String)> {
    let source = wgpu::ShaderSource::Wgsl(source.into());
    let mut module = None;
    let descriptor = wgpu::ShaderModuleDescriptor { label: None, source };
    let _ =
        context.attempt(|| module = Some(context.device.create_shader_module(descriptor))).await;
    let messages = module?.get_compilation_info().await.messages;
    let at =
        messages.iter().position(|it| it.message_type == wgpu::CompilationMessageType::Error)?;
    // The notes after an error point to what it involves, such as an earlier declaration.
    let places = messages[at..].iter().filter_map(|it| Some(it.location?.offset as usize));
    Some((places.collect(), messages[at].message.clone()))
}
