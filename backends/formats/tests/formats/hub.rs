//! The hub client: redirects, retries, and `huggingface_hub`'s environment variables.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use formats::hub::{Hub, ModelName};
use tempfile::TempDir;

use crate::{assert_mentions, golden};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// A mock hub on loopback. It sends the scripted statuses and headers first, and then answers every
/// request with a model's `config.json`.
struct Server {
    address: String,
    /// Each request's lines, in lower case.
    requests: Arc<Mutex<Vec<String>>>,
}

impl Server {
    /// `ADDRESS` in a response stands for the server's own.
    fn new(responses: &[&str]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        let scripted = Vec::from_iter(
            responses
                .iter()
                .map(|text| text.replace("ADDRESS", &address)),
        );
        let requests = Arc::new(Mutex::new(Vec::new()));
        let log = requests.clone();
        std::thread::spawn(move || {
            let mut scripted = scripted.into_iter();
            let config = fs::read_to_string(golden("backbones/qwen3/config.json")).unwrap();
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let request = Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n");
                let head = scripted
                    .next()
                    .unwrap_or(format!("200 OK\r\nx-repo-commit: {COMMIT}"));
                let body = if request.starts_with("GET") {
                    &config
                } else {
                    ""
                };
                log.lock().unwrap().push(request.to_lowercase());
                let length = body.len();
                let response = format!(
                    "HTTP/1.1 {head}\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}"
                );
                stream.write_all(response.as_bytes()).unwrap();
            }
        });
        Self { address, requests }
    }

    fn request(&self, index: usize) -> String {
        self.requests.lock().unwrap()[index].clone()
    }

    /// An environment whose endpoint is this server's path `/mirror`.
    fn env(&self) -> Env {
        let folder = TempDir::new().unwrap();
        let variables = [
            ("HF_HOME", folder.path().display().to_string()),
            ("HF_ENDPOINT", format!("{}/mirror", self.address)),
        ];
        Env {
            folder,
            variables: variables.into(),
        }
    }
}

/// The environment variables of a hub client, and its temporary `HF_HOME`.
struct Env {
    folder: TempDir,
    variables: BTreeMap<&'static str, String>,
}

fn pin(env: &Env) -> anyhow::Result<String> {
    let hub = Hub::from_variables(|name| env.variables.get(name).cloned());
    hub.pin(&ModelName::parse("org/tiny").unwrap())
}

#[test]
fn every_form_of_redirect_is_followed() {
    for (location, path) in [
        ("ADDRESS/cache/config.json?a=b", "/cache/config.json?a=b"),
        ("/mirror/org/new/config.json", "/mirror/org/new/config.json"),
        (
            "../v2/config.json",
            "/mirror/org/tiny/resolve/v2/config.json",
        ),
    ] {
        let server = Server::new(&[&format!("307 Temporary Redirect\r\nlocation: {location}")]);
        assert_eq!(pin(&server.env()).unwrap(), COMMIT);
        assert!(
            server.request(1).starts_with(&format!("head {path} ")),
            "{location}"
        );
    }
}

#[test]
fn the_token_does_not_follow_a_redirect_to_another_server() {
    let other = Server::new(&[]);
    let server = Server::new(&[&format!(
        "302 Found\r\nlocation: {}/config.json",
        other.address
    )]);
    let mut env = server.env();
    env.variables.insert("HF_TOKEN", "secret".into());
    assert_eq!(pin(&env).unwrap(), COMMIT);
    assert!(server.request(0).contains("bearer secret"));
    assert!(!other.request(0).contains("secret"));
}

#[test]
fn a_busy_hub_is_asked_again_but_not_for_ever() {
    let busy = "429 Too Many Requests\r\nretry-after: 0\r\nx-error-message: Slow down";
    let server = Server::new(&[busy, "408 Request Timeout\r\nretry-after: 0"]);
    assert_eq!(pin(&server.env()).unwrap(), COMMIT);
    let server = Server::new(&[busy; 6]);
    assert_mentions(pin(&server.env()), "429 Too Many Requests (Slow down)");
}

#[test]
fn the_hubs_explanation_is_shown() {
    for status in ["403 Forbidden", "404 Not Found"] {
        let server = Server::new(&[&format!("{status}\r\nx-error-message: Awaiting review")]);
        assert_mentions(pin(&server.env()), "Awaiting review");
    }
}

#[test]
fn the_other_variables_of_huggingface_hub_are_followed() {
    for (variable, value, token) in [
        ("HUGGING_FACE_HUB_TOKEN", "old", Some("old")),
        ("HF_TOKEN_PATH", "$HF_HOME/other", Some("elsewhere")),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "0", Some("saved")),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1", None),
    ] {
        let server = Server::new(&[]);
        let mut env = server.env();
        fs::write(env.folder.path().join("token"), "saved\n").unwrap();
        fs::write(env.folder.path().join("other"), "elsewhere\n").unwrap();
        env.variables.insert(variable, value.into());
        pin(&env).unwrap();
        let request = server.request(0);
        let sent = request
            .lines()
            .find_map(|line| line.strip_prefix("authorization: bearer "));
        assert_eq!(sent, token, "{variable}");
    }

    let server = Server::new(&[]);
    let mut env = server.env();
    env.variables.insert("TRANSFORMERS_OFFLINE", "1".into());
    assert_mentions(pin(&env), "TRANSFORMERS_OFFLINE is set");
    env.variables.insert("HF_HUB_OFFLINE", "0".into());
    let cache = env.folder.path().join("old cache");
    env.variables
        .insert("HUGGINGFACE_HUB_CACHE", cache.display().to_string());
    pin(&env).unwrap();
    assert!(cache.join("models--org--tiny/refs/main").is_file());
}
