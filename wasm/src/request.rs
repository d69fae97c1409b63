//! Requests that wait for a busy server, and keep the caller's headers from other origins.

use js_sys::{Promise, Reflect};
use wasm_bindgen::prelude::*;
use web_sys::{AbortSignal, Headers, RequestCache, RequestInit, Response};

use crate::js::{Thrown, ignore, property, settled_within, sleep};

#[wasm_bindgen]
extern "C" {
    // The global function, since pages, workers and Node each have another global object.
    #[wasm_bindgen(catch)]
    fn fetch(url: &str, options: &RequestInit) -> Thrown<Promise>;

    #[wasm_bindgen(js_name = URL)]
    type Url;
    #[wasm_bindgen(constructor, catch, js_class = "URL")]
    fn new(url: &str, base: &str) -> Thrown<Url>;
    #[wasm_bindgen(method, getter)]
    fn href(this: &Url) -> String;
    #[wasm_bindgen(method, getter)]
    fn origin(this: &Url) -> String;
}

/// How long a server may be silent.
pub(crate) const PATIENCE_SECONDS: u32 = 30;
const MAX_REDIRECTS: u32 = 20;
/// Pauses for one request, as in huggingface_hub, and the longest that a server may ask for.
const MAX_PAUSES: u32 = 5;
const MAX_PAUSE_SECONDS: u32 = 600;

#[derive(Clone, Default)]
pub(crate) struct Client {
    pub headers: Vec<(String, String)>,
    pub signal: Option<AbortSignal>,
    /// It does not wait for a server that is busy.
    pub is_hasty: bool,
}

/// Where a request may be redirected to, and so which headers it may carry.
#[derive(Clone, Copy, PartialEq)]
enum Reach {
    /// Nowhere, with all headers.
    OneHop,
    /// Within the page's own origin, with all headers.
    PageOrigin,
    /// Anywhere, with `Authorization`, the one header that `fetch` drops when the origin changes.
    WithToken,
    /// Anywhere, with none.
    Bare,
}

fn is_token(header: &str) -> bool {
    header.eq_ignore_ascii_case("authorization")
}

pub(crate) fn discard(response: &Response) {
    if let Some(body) = response.body() {
        ignore(body.cancel());
    }
}

/// The seconds until a server takes requests again, if it tells and the browser shows it.
fn wait_asked_for(response: &Response) -> Option<u32> {
    let header = |name| response.headers().get(name).ok().flatten();
    let until_reset = || header("ratelimit")?.rsplit_once("t=")?.1.parse().ok();
    header("retry-after").and_then(|it| it.parse().ok()).or_else(until_reset)
}

impl Client {
    pub fn is_aborted(&self) -> bool {
        self.signal.as_ref().is_some_and(AbortSignal::aborted)
    }

    /// Asking for a range also makes the browser ask for the file uncompressed, so lengths are true.
    pub async fn request(&self, method: &str, url: &str, start: Option<u64>) -> Thrown<Response> {
        let mut pauses = 0;
        loop {
            let response = self.follow(method, url, start).await?;
            let seconds = wait_asked_for(&response).unwrap_or(1 << pauses.min(3));
            let gives_up = self.is_hasty || pauses == MAX_PAUSES || seconds > MAX_PAUSE_SECONDS;
            if response.status() != 429 || gives_up {
                return Ok(response);
            }
            discard(&response);
            for _ in (0..seconds).take_while(|_| !self.is_aborted()) {
                sleep(1).await;
            }
            pauses += 1;
        }
    }

    /// `fetch` would hand every header but `Authorization` to wherever a redirect leads.
    async fn follow(&self, method: &str, first: &str, start: Option<u64>) -> Thrown<Response> {
        if self.headers.iter().all(|(name, _)| is_token(name)) {
            return self.send(method, first, start, Reach::WithToken).await;
        }
        let mut url = Url::new(first, first)?;
        let origin = url.origin();
        for _ in 0..MAX_REDIRECTS {
            let here = url.href();
            let mut response = self.send(method, &here, start, Reach::OneHop).await?;
            let mut target =
                response.headers().get("location")?.filter(|_| response.status() / 100 == 3);
            // A browser shows where a redirect leads only by following it.
            if property(&response, "type") == "opaqueredirect" {
                response = self.send(method, &here, start, Reach::WithToken).await?;
                if !response.redirected() {
                    discard(&response);
                    let problem = "it redirects, which could show the headers to another origin; \
                                   send a token as Authorization, or name the final URL";
                    let within = self.send(method, &here, start, Reach::PageOrigin).await;
                    return within.map_err(|_| problem.into());
                }
                if Url::new(&response.url(), &here)?.origin() == origin {
                    target = Some(response.url());
                }
            }
            let Some(target) = target else { return Ok(response) };
            discard(&response);
            url = Url::new(&target, &here)?;
            if url.origin() != origin {
                return self.send(method, &url.href(), start, Reach::Bare).await;
            }
        }
        Err("it redirects without end".into())
    }

    async fn send(
        &self,
        method: &str,
        url: &str,
        start: Option<u64>,
        reach: Reach,
    ) -> Thrown<Response> {
        let (options, headers) = (RequestInit::new(), Headers::new()?);
        for (name, value) in &self.headers {
            if reach != Reach::Bare && (reach != Reach::WithToken || is_token(name)) {
                headers.set(name, value)?;
            }
        }
        start.iter().try_for_each(|start| headers.set("range", &format!("bytes={start}-")))?;
        let set = |option: &str, value: &str| Reflect::set(&options, &option.into(), &value.into());
        match reach {
            Reach::OneHop => set("redirect", "manual")?,
            Reach::PageOrigin => set("mode", "same-origin")?,
            Reach::WithToken | Reach::Bare => set("redirect", "follow")?,
        };
        options.set_method(method);
        options.set_headers(&headers);
        options.set_signal(self.signal.as_ref());
        // The browser's own cache would hold the weights a second time.
        options.set_cache(RequestCache::NoStore);
        settled_within(PATIENCE_SECONDS, fetch(url, &options)?).await
    }
}
