//! The hub client against the habits of mirrors, busy hubs and `huggingface_hub`'s variables.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use formats::backbone::DecoderConfig;
use formats::hub::{Hub, ModelName};
use serde_json::{Value, json};
use sweeps::{Overrides, Recipe};

use crate::{User, assert_mentions, golden, ids};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// A server on loopback. It gives these statuses and headers first, and then a model's `config.json`.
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
            let config = std::fs::read_to_string(golden("backbones/qwen3/config.json")).unwrap();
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

    /// A user whose endpoint is this server's path `/mirror`.
    fn user(&self) -> User {
        let mut user = User {
            dry_run: false,
            ..User::new()
        };
        user.variables.remove("HF_HUB_OFFLINE");
        user.variables
            .insert("HF_ENDPOINT", format!("{}/mirror", self.address));
        user
    }
}

fn pin(user: &User) -> anyhow::Result<String> {
    let hub = Hub::from_variables(|name| user.variables.get(name).cloned());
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
        assert_eq!(pin(&server.user()).unwrap(), COMMIT);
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
    let mut user = server.user();
    user.variables.insert("HF_TOKEN", "secret".into());
    assert_eq!(pin(&user).unwrap(), COMMIT);
    assert!(server.request(0).contains("bearer secret"));
    assert!(!other.request(0).contains("secret"));
}

#[test]
fn a_busy_hub_is_asked_again_but_not_for_ever() {
    let busy = "429 Too Many Requests\r\nretry-after: 0\r\nx-error-message: Slow down";
    let server = Server::new(&[busy, "408 Request Timeout\r\nretry-after: 0"]);
    assert_eq!(pin(&server.user()).unwrap(), COMMIT);
    let server = Server::new(&[busy; 6]);
    assert_mentions(pin(&server.user()), "429 Too Many Requests (Slow down)");
}

#[test]
fn the_hubs_explanation_is_shown() {
    for status in ["403 Forbidden", "404 Not Found"] {
        let server = Server::new(&[&format!("{status}\r\nx-error-message: Awaiting review")]);
        assert_mentions(pin(&server.user()), "Awaiting review");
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
        let mut user = server.user();
        user.write("hf/token", "saved\n");
        user.write("hf/other", "elsewhere\n");
        user.variables.insert(variable, value.into());
        pin(&user).unwrap();
        let request = server.request(0);
        let sent = request
            .lines()
            .find_map(|line| line.strip_prefix("authorization: bearer "));
        assert_eq!(sent, token, "{variable}");
    }

    let server = Server::new(&[]);
    let mut user = server.user();
    user.variables.insert("TRANSFORMERS_OFFLINE", "1".into());
    assert_mentions(pin(&user), "TRANSFORMERS_OFFLINE is set");
    user.variables.insert("HF_HUB_OFFLINE", "0".into());
    let cache = user.path("old cache");
    user.variables
        .insert("HUGGINGFACE_HUB_CACHE", cache.display().to_string());
    pin(&user).unwrap();
    assert!(cache.join("models--org--tiny/refs/main").is_file());
}

#[test]
fn a_stored_commit_names_the_jobs_even_when_the_cache_has_lost_it() {
    let server = Server::new(&[]);
    let mut user = server.user();
    let first = user.plan("dataset = 'demo';backbone = 'org/tiny'").unwrap();
    std::fs::remove_dir_all(user.path("hf")).unwrap();
    server.requests.lock().unwrap().clear();
    for dry_run in [true, false] {
        user.dry_run = dry_run;
        let mut paper = user.paper().with_stored_commits(|_| Some(COMMIT.into()));
        let recipe = Recipe::load(&user.path("r.toml")).unwrap();
        let plan = sweeps::plan(&recipe, &Overrides::default(), &mut paper, &user.host()).unwrap();
        assert_eq!(ids(&plan), ids(&first));
        assert_eq!(plan.preview.downloads.len(), usize::from(dry_run));
    }
    assert!(server.request(0).contains(COMMIT));
}

#[test]
fn rope_scaling_wins_over_rope_parameters_unless_it_is_empty() {
    let frequencies = |scaling: &Value, parameters: &Value| {
        let config = json!({
            "model_type": "llama", "vocab_size": 8, "hidden_size": 16, "intermediate_size": 8,
            "num_hidden_layers": 1, "num_attention_heads": 2, "rope_theta": 500.0,
            "rope_scaling": scaling, "rope_parameters": parameters,
        });
        DecoderConfig::parse(&config.to_string()).map(|config| config.rope_frequencies)
    };
    let plain = json!({ "rope_type": "default" });
    let scaled = json!({
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    });
    let wanted = frequencies(&scaled, &Value::Null).unwrap();
    assert_ne!(frequencies(&Value::Null, &plain).unwrap(), wanted);
    assert_eq!(frequencies(&scaled, &plain).unwrap(), wanted);
    assert_eq!(frequencies(&json!({}), &scaled).unwrap(), wanted);
    assert_mentions(frequencies(&json!({ "type": "yarn" }), &plain), "`yarn`");
}
