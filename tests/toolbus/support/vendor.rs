//! A mock API on loopback that speaks HTTPS and HTTP on one port. It echoes each request's head,
//! meaning the request line and headers.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::Arc;

use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose,
};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use tempfile::NamedTempFile;

use super::{Stack, StackBuilder};

pub struct TlsEchoServer {
    pub port: u16,
    seen: Arc<Mutex<Vec<String>>>,
    /// The body that `/jwks` returns.
    pub jwks: Arc<Mutex<String>>,
    root: NamedTempFile,
}

impl TlsEchoServer {
    pub fn start() -> Self {
        let mut root = CertificateParams::default();
        root.distinguished_name
            .push(DnType::CommonName, "a vendor's root");
        root.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        root.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let root = CertifiedIssuer::self_signed(root, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let leaf = CertificateParams::new(["localhost", "127.0.0.1"].map(String::from))
            .unwrap()
            .signed_by(&key, &root)
            .unwrap();
        let config = ServerConfig::builder_with_provider(
            rustls::crypto::aws_lc_rs::default_provider().into(),
        );
        let config = config
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth();
        let config = Arc::new(
            config
                .with_single_cert(
                    vec![leaf.der().clone()],
                    key.serialize_der().try_into().unwrap(),
                )
                .unwrap(),
        );
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let vendor = Self {
            port,
            seen: Arc::default(),
            jwks: Arc::default(),
            root: NamedTempFile::new().unwrap(),
        };
        std::fs::write(&vendor.root, root.pem()).unwrap();
        let seen = Arc::clone(&vendor.seen);
        let jwks = Arc::clone(&vendor.jwks);
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let config = Arc::clone(&config);
                let seen = Arc::clone(&seen);
                let jwks = Arc::clone(&jwks);
                let mut first = [0];
                std::thread::spawn(move || match stream.peek(&mut first) {
                    Ok(1) if first == [0x16] => serve(
                        StreamOwned::new(ServerConnection::new(config).unwrap(), stream),
                        &seen,
                        &jwks,
                    ),
                    _ => serve(stream, &seen, &jwks),
                });
            }
        });
        vendor
    }

    /// Returns a builder for a stack that may reach this server and trusts its certificate.
    pub fn stack_builder(&self) -> StackBuilder {
        Stack::builder()
            .set("TOOLBUS_ALLOW_PRIVATE", format!("127.0.0.1:{}", self.port))
            .set("TOOLBUS_CA_FILE", self.root.path().display())
    }

    /// Removes and returns the request heads recorded so far, in lower case.
    pub fn take_request_heads(&self) -> String {
        std::mem::take(&mut *self.seen.lock())
            .concat()
            .to_lowercase()
    }
}

fn serve(stream: impl Read + Write, seen: &Mutex<Vec<String>>, jwks: &Mutex<String>) {
    let mut stream = BufReader::new(stream);
    loop {
        let lines: Vec<_> = (&mut stream)
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty())
            .collect();
        let Some(first) = lines.first() else { return };
        let head = lines.join("\n") + "\n";
        seen.lock().push(head.clone());
        let body = if first.contains("/jwks") {
            jwks.lock().clone()
        } else {
            head
        };
        let encoding = if first.contains("/gzip") {
            "gzip"
        } else {
            "identity"
        };
        let answer = format!(
            "HTTP/1.1 200 OK\r\nX-Echo: {}\r\nContent-Encoding: {encoding}\r\n\
             Content-Length: {}\r\n\r\n{body}",
            lines.join("|"),
            body.len()
        );
        let _ = stream
            .get_mut()
            .write_all(answer.as_bytes())
            .and_then(|()| stream.get_mut().flush());
    }
}
