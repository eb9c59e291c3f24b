//! The private certificate authority with which the proxy intercepts HTTPS to a credential's hosts.
//! Its key exists only in this process's memory, and only sandboxes that are given a credential's
//! placeholder trust it.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use moka::sync::Cache;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};
use toolbus_schemas::CallError;
use toolbus_schemas::network::Host;

use super::Stream;
use crate::sandbox::{Job, Sandbox, TempFolder};

const MAX_CACHED_HOSTS: u64 = 1024;
const BUNDLE_FILE: &str = "roots.pem";
/// The variables through which OpenSSL, Go, curl, Python, Node, git and the AWS libraries find root
/// certificates.
const CA_BUNDLE_VARIABLES: [&str; 6] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "GIT_SSL_CAINFO",
    "AWS_CA_BUNDLE",
];

type BoxError = Box<dyn std::error::Error + Send + Sync>;

pub(in crate::sandbox) struct CertificateAuthority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    acceptors: Cache<Host, TlsAcceptor>,
    connector: TlsConnector,
    folder: TempFolder,
    /// The worker's own root certificates and this authority's, as PEM.
    bundle: String,
}

impl Sandbox {
    /// Returns the authority, creating it on first use, or `None` for a call that is given no
    /// placeholder.
    pub(in crate::sandbox) fn authority(
        &self,
        job: &Job,
    ) -> Result<Option<Arc<CertificateAuthority>>, CallError> {
        if job
            .credentials
            .iter()
            .all(|each| each.declared.is_exposed())
        {
            return Ok(None);
        }
        let mut kept = self.authority.lock();
        let authority = match &*kept {
            Some(authority) => authority,
            None => {
                let made = CertificateAuthority::new(
                    self.new_folder()?,
                    self.config.trusted_roots.as_deref(),
                );
                kept.insert(
                    made.map_err(|error| TempFolder::write_error(io::Error::other(error)))?
                        .into(),
                )
            }
        };
        authority.write_bundle().map_err(TempFolder::write_error)?;
        Ok(Some(Arc::clone(authority)))
    }
}

impl CertificateAuthority {
    fn new(folder: TempFolder, more_roots: Option<&str>) -> Result<Self, BoxError> {
        let mut own = CertificateParams::default();
        own.distinguished_name
            .push(DnType::CommonName, "toolbus proxy");
        own.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        own.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let issuer = CertifiedIssuer::self_signed(own, KeyPair::generate()?)?;
        let mut trusted = rustls_native_certs::load_native_certs().certs;
        trusted.extend(
            CertificateDer::pem_slice_iter(more_roots.unwrap_or_default().as_bytes()).flatten(),
        );
        let bundle = trusted.iter().chain([issuer.der()]).map(pem).collect();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted);
        let client = ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()?;
        let client = Arc::new(client.with_root_certificates(roots).with_no_client_auth()).into();
        Ok(Self {
            issuer,
            acceptors: Cache::new(MAX_CACHED_HOSTS),
            connector: client,
            folder,
            bundle,
        })
    }

    /// Writes the bundle if it is missing, as it also is after a cleaner of temporary files has
    /// removed it.
    fn write_bundle(&self) -> io::Result<()> {
        let path = self.folder.0.join(BUNDLE_FILE);
        if !path.exists() {
            std::fs::create_dir_all(&self.folder.0)
                .and_then(|()| std::fs::write(&path, &self.bundle))?;
            TempFolder::make_world_readable(&self.folder.0)
                .and_then(|()| TempFolder::make_world_readable(&path))?;
        }
        Ok(())
    }

    pub(in crate::sandbox) fn folder(&self) -> PathBuf {
        self.folder.0.clone()
    }

    pub(in crate::sandbox) fn variables(&self) -> [(String, String); CA_BUNDLE_VARIABLES.len()] {
        CA_BUNDLE_VARIABLES.map(|name| {
            (
                name.to_owned(),
                self.folder
                    .0
                    .join(BUNDLE_FILE)
                    .to_string_lossy()
                    .into_owned(),
            )
        })
    }

    /// Accepts the tool's TLS connection, with a certificate for `host`.
    pub(super) async fn accept<S: Stream>(
        &self,
        host: &Host,
        tool: S,
    ) -> io::Result<server::TlsStream<S>> {
        let acceptor = self
            .acceptors
            .try_get_with_by_ref(host, || self.build_acceptor(host))
            .map_err(|error| io::Error::other(error.to_string()))?;
        acceptor.accept(tool).await
    }

    /// Opens a TLS connection to the real `host`, and verifies its certificate.
    pub(super) async fn connect(
        &self,
        host: &Host,
        stream: TcpStream,
    ) -> io::Result<client::TlsStream<TcpStream>> {
        self.connector
            .connect(
                ServerName::try_from(host.as_str().to_owned()).map_err(io::Error::other)?,
                stream,
            )
            .await
    }

    fn build_acceptor(&self, host: &Host) -> Result<TlsAcceptor, BoxError> {
        let mut leaf = CertificateParams::new([host.as_str().to_owned()])?;
        let key = KeyPair::generate()?;
        leaf.use_authority_key_identifier_extension = true;
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let chain = vec![leaf.signed_by(&key, &self.issuer)?.der().clone()];
        let config = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()?;
        let config = config
            .with_no_client_auth()
            .with_single_cert(chain, PrivateKeyDer::try_from(key.serialize_der())?)?;
        Ok(Arc::new(config).into())
    }
}

fn pem(certificate: &CertificateDer) -> String {
    let lines: String = certificate
        .chunks(48)
        .map(|chunk| BASE64_STANDARD.encode(chunk) + "\n")
        .collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}
