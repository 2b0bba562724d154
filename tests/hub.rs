//! Downloads, from an imitation of the hub on loopback.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;

use tiny_http::{Header, Response, Server};

use crate::data::hub_files;
use crate::support::Sandbox;

const REVISION: &str = "b08601e04326c79dfdd32d625aee71d232d685c3";

/// Serves files by their paths until it is dropped.
struct Hub(Arc<Server>);

impl Hub {
    fn serve(files: HashMap<String, Vec<u8>>) -> Self {
        let server = Arc::new(Server::http("127.0.0.1:0").unwrap());
        let hub = Self(server.clone());
        std::thread::spawn(move || {
            for request in server.incoming_requests() {
                let header = |name: &str, value: &str| Header::from_bytes(name, value).unwrap();
                let response = match files.get(request.url()) {
                    Some(bytes) => Response::from_data(bytes.clone())
                        .with_header(header("ETag", &request.url().replace('/', "-"))),
                    None => Response::from_data([])
                        .with_status_code(404)
                        .with_header(header("X-Error-Code", "EntryNotFound")),
                };
                let response = response.with_header(header("X-Repo-Commit", REVISION));
                request.respond(response.with_chunked_threshold(usize::MAX)).unwrap();
            }
        });
        hub
    }

    fn endpoint(&self) -> String {
        format!("http://{}", self.0.server_addr())
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        self.0.unblock();
    }
}

fn wikitext() -> HashMap<String, Vec<u8>> {
    let folder = format!("/datasets/Salesforce/wikitext/resolve/{REVISION}/wikitext-103-v1");
    hub_files().map(|(name, bytes)| (format!("{folder}/{name}"), bytes)).into()
}

/// These files of `origin`'s run, as the hub's model `owner/tiny`.
fn tiny_model(origin: &Sandbox, names: &[impl Display]) -> HashMap<String, Vec<u8>> {
    let served = |name| {
        (format!("/owner/tiny/resolve/main/{name}"), origin.read(&format!("run/model/{name}")))
    };
    names.iter().map(served).collect()
}

/// A sandbox with `download.toml`, which is `tiny.toml` without its `data`.
fn without_data(endpoint: &str) -> Sandbox {
    let sandbox = Sandbox::with_hub(endpoint);
    let recipe = String::from_utf8(sandbox.read("tiny.toml")).unwrap();
    sandbox.write("download.toml", recipe.replace("data = \"corpus\"", ""));
    sandbox
}

#[test]
fn wikitext_is_downloaded_at_its_revision_and_then_needs_no_hub() {
    let hub = Hub::serve(wikitext());
    let sandbox = without_data(&hub.endpoint());
    let local = sandbox.train_tiny("local", "");
    sandbox.run("train download.toml out=downloaded");
    drop(hub);
    sandbox.run("train download.toml out=cached");
    for run in ["downloaded", "cached"] {
        assert_eq!(sandbox.metric(run, "train", "loss"), local);
        assert_eq!(sandbox.metric(run, "test", "loss"), sandbox.metric("local", "test", "loss"));
    }
}

#[test]
fn a_failed_download_says_how_to_pass_data_and_trains_nothing() {
    let mut files = wikitext();
    files.retain(|path, _| !path.contains("train-00001"));
    let hub = Hub::serve(files);
    let sandbox = without_data(&hub.endpoint());
    let parts = ["train-00001-of-00002.parquet", "data=FOLDER", "wiki.train.tokens"];
    sandbox.fails("train download.toml", 1, &parts);
    assert!(!sandbox.path("runs").exists());
    Sandbox::new().fails("train wt2 devices=cpu", 1, &["wikitext-2", "data=FOLDER"]);
}

#[test]
fn a_model_is_found_by_its_hub_name() {
    let origin = Sandbox::new();
    origin.train_tiny("run", "");
    let hub = Hub::serve(tiny_model(&origin, &origin.list("run/model")));
    let sandbox = Sandbox::with_hub(&hub.endpoint());
    assert_eq!(
        sandbox.run("eval tiny.toml model=owner/tiny")["loss"],
        origin.run("eval run")["loss"]
    );
    sandbox.fails("eval tiny.toml model=owner/other", 2, &["owner/other"]);
}

#[test]
fn a_cached_model_that_lacks_a_file_needs_no_hub() {
    let origin = Sandbox::new();
    origin.train_tiny("run", "");
    let hub = Hub::serve(tiny_model(&origin, &["config.json", "model.safetensors"]));
    let sandbox = Sandbox::with_hub(&hub.endpoint());
    let loss = || sandbox.run("eval tiny.toml model=owner/tiny")["loss"].clone();
    let online = loss();
    drop(hub);
    assert_eq!(loss(), online);
}
