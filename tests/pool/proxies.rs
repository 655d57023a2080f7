//! How orch chooses a proxy from the environment, tested with mock proxies on loopback.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::project::{Project, assert_has};
use crate::wandb::start;
use crate::wandb_server::Server;

/// An HTTP and SOCKS5 proxy that forwards every connection to the mock server, whichever host the
/// client asks for.
struct Proxy {
    address: String,
    /// The first line of each HTTP request, or "SOCKS5".
    requests: Arc<Mutex<Vec<String>>>,
}

impl Proxy {
    fn start(server: &Server) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self {
            address: listener.local_addr().unwrap().to_string(),
            requests: Arc::default(),
        };
        let target = server.host().to_owned();
        let requests = proxy.requests.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let _ = relay(client, &target, &requests);
            }
        });
        proxy
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

/// Serves one proxy connection by forwarding it to `target`. A `CONNECT` is recorded and refused.
fn relay(mut client: TcpStream, target: &str, requests: &Mutex<Vec<String>>) -> io::Result<()> {
    let mut reader = BufReader::new(client.try_clone()?);
    let mut line = String::new();
    if reader.fill_buf()?.first() == Some(&5) {
        // The greeting with one method, then a request to connect to an IPv4 address.
        reader.read_exact(&mut [0; 3])?;
        client.write_all(&[5, 0])?;
        reader.read_exact(&mut [0; 10])?;
        client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
        requests.lock().unwrap().push("SOCKS5".to_owned());
    } else {
        reader.read_line(&mut line)?;
        requests.lock().unwrap().push(line.trim().to_owned());
        if line.starts_with("CONNECT") {
            return client.write_all(b"HTTP/1.1 403 Forbidden\r\n\r\n");
        }
    }
    let mut server = TcpStream::connect(target)?;
    server.write_all(line.replace(&format!("http://{target}"), "").as_bytes())?;
    let mut upstream = server.try_clone()?;
    thread::spawn(move || io::copy(&mut reader, &mut upstream));
    io::copy(&mut server, &mut client).map(drop)
}

#[test]
fn wandb_takes_the_proxy_of_its_scheme_and_then_all_proxy() {
    let project = Project::new(1, "");
    let server = Server::start();
    let proxy = Proxy::start(&server);
    project.write("orch.toml", "[wandb]\nproject = 'p'");
    let doctor = |variables: &[(&str, &str)], status| {
        let findings = start(&project, &server, "doctor", variables).ends_with(status);
        (findings.stdout, proxy.take_requests())
    };
    let http = format!("http://{}", proxy.address);
    let socks = format!("socks5://{}", proxy.address);
    let forwarded = format!("POST http://{}/graphql HTTP/1.1", server.host());
    let all = ("ALL_PROXY", &*socks);
    assert_eq!(doctor(&[all, ("http_proxy", &http)], 0).1, [forwarded]);
    assert_eq!(doctor(&[all, ("https_proxy", &http)], 0).1, ["SOCKS5"]);
    assert_eq!(doctor(&[all, ("no_proxy", "127.0.0.0/8")], 0).1, [""; 0]);
    assert_eq!(server.state().requests, 3);

    let secure = format!("https://{}", server.host());
    let variables = [all, ("https_proxy", &http), ("WANDB_BASE_URL", &secure)];
    let tunnel = format!("CONNECT {} HTTP/1.1", server.host());
    assert_eq!(doctor(&variables, 1).1, [tunnel]);
    let (findings, _) = doctor(&[("http_proxy", "htp://me:secret@127.0.0.1:1")], 1);
    assert_has(&findings, &["http_proxy must be a proxy's URL"]);
    assert!(!findings.contains("secret") && server.state().requests == 3);
}

#[test]
#[cfg_attr(not(feature = "paper"), ignore = "needs the feature paper")]
fn the_hub_is_reached_through_https_proxy_though_all_proxy_is_set() {
    let project = Project::empty();
    let server = Server::start();
    let proxy = Proxy::start(&server);
    project.write(
        "r.toml",
        "[params]\nmethod = 'cover'\ndataset = 'demo'\nbackbone = 'lab/model'\n",
    );
    let mut sweep = project.command("sweep r.toml");
    sweep
        .env_remove("HF_HUB_OFFLINE")
        .env("HF_ENDPOINT", format!("https://{}", server.host()))
        .env("ALL_PROXY", format!("socks5://{}", proxy.address))
        .env("https_proxy", format!("http://{}", proxy.address));
    let output = project.spawn(&mut sweep).ends_with(2);
    let tunnel = format!("CONNECT {} HTTP/1.1", server.host());
    let requests = proxy.take_requests();
    assert_eq!(requests.first(), Some(&tunnel), "{}", output.stderr);
}
