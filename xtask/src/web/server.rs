//! Serves the example pages to this machine.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow};
use tiny_http::{Header, Response, Server};

use super::SITE;
use crate::tools::FASHION_MNIST;

fn locate(url: &str) -> Option<PathBuf> {
    let path = url.split('?').next()?.trim_start_matches('/');
    let is_plain = |part: &str| !part.starts_with('.') && !part.contains(['\\', ':']);
    let (folder, file) = match path.strip_prefix("fashion-mnist/") {
        Some(file) => (FASHION_MNIST, file.trim_start_matches('/')),
        None => (SITE, if path.is_empty() { "index.html" } else { path }),
    };
    Some(Path::new(folder).join(file)).filter(|it| path.split('/').all(is_plain) && it.is_file())
}

fn content_type(file: &Path) -> &'static str {
    match file.extension().and_then(|it| it.to_str()) {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css",
        Some("js") => "text/javascript",
        Some("wasm") => "application/wasm",
        _ => "application/octet-stream",
    }
}

pub fn serve(port: u16) -> Result<()> {
    let server = Server::http(("127.0.0.1", port))
        .map_err(|error| anyhow!("cannot serve on port {port} ({error}); name another"))?;
    println!("The examples are at http://{}/", server.server_addr());
    for request in server.incoming_requests() {
        let found = locate(request.url()).and_then(|path| {
            let header = Header::from_bytes("content-type", content_type(&path)).ok()?;
            Some(Response::from_file(File::open(path).ok()?).with_header(header).boxed())
        });
        // A browser may leave a response unread while it asks for another.
        std::thread::spawn(|| {
            request.respond(found.unwrap_or_else(|| Response::empty(404).boxed()))
        });
    }
    Ok(())
}
