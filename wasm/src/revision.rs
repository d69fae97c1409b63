//! What a hub says of a branch: its commit, and its files.

use js_sys::Array;
use wasm_bindgen::{JsCast, JsValue};
use web_sys::Response;

use crate::{
    js::{property, settled_within},
    request::{Client, PATIENCE_SECONDS},
};

/// The URL of a folder on a hub: `<model>/resolve/<name>/<folder>`.
pub(crate) struct Branch<'a> {
    model: &'a str,
    name: &'a str,
    folder: &'a str,
}

impl<'a> Branch<'a> {
    pub fn of(url: &'a str) -> Option<Self> {
        let (model, rest) = url.split_once("/resolve/")?;
        let (name, folder) = rest.split_once('/')?;
        Some(Self { model, name, folder })
    }

    /// The same folder at a commit, which a server has named.
    pub fn at(&self, commit: &str) -> Option<String> {
        let is_plain = !commit.is_empty() && commit.bytes().all(|it| it.is_ascii_alphanumeric());
        is_plain.then(|| format!("{}/resolve/{commit}/{}", self.model, self.folder))
    }

    /// The same folder at the branch's commit, unless the server is no real hub.
    pub async fn look_up(&self, client: &Client) -> Option<String> {
        // The hub names the commit in its answer for any small file, even one that it lacks.
        let small = format!("{}/resolve/{}/config.json", self.model, self.name);
        let answer = client.request("HEAD", &small, None).await.ok();
        match answer.and_then(|it| it.headers().get("x-repo-commit").ok()?) {
            Some(commit) => self.at(&commit),
            None => self.at(&property(&self.describe(client).await?, "sha").as_string()?),
        }
    }

    /// The names of the folder's files, if the hub lists them.
    pub async fn files(&self, client: &Client) -> Option<Vec<String>> {
        let siblings: Array =
            property(&self.describe(client).await?, "siblings").dyn_into().ok()?;
        let name =
            |it| Some(property(&it, "rfilename").as_string()?.strip_prefix(self.folder)?.into());
        Some(siblings.iter().filter_map(name).collect())
    }

    async fn describe(&self, client: &Client) -> Option<JsValue> {
        let (start, name) = self.model.rsplit_once('/')?;
        // The headers must stay on the origin, whose host is no owner.
        let (hub, owner) = start.rsplit_once('/').filter(|(hub, _)| !hub.ends_with('/'))?;
        let model = format!("{hub}/api/models/{owner}/{name}");
        let revision = format!("{model}/revision/{}", self.name);
        // Not every mirror has both forms.
        for url in (self.name == "main").then_some(model).into_iter().chain([revision]) {
            if let Some(response) =
                client.request("GET", &url, None).await.ok().filter(Response::ok)
            {
                return settled_within(PATIENCE_SECONDS, response.json().ok()?).await.ok();
            }
        }
        None
    }
}
