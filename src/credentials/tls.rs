//! A TLS client's configuration from its files, and its failures in words.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{AlertDescription, CertificateError, ClientConfig, InconsistentKeys, RootCertStore};

use super::{Chain, FileError};
use crate::model::Timestamp;

/// The PEM files of one TLS client.
#[derive(Clone, Debug, Default)]
pub struct TlsFiles {
    /// Files of authorities, or folders of such files. With none, the system's authorities are trusted.
    pub authorities: Vec<PathBuf>,
    /// Its certificate and its key (PKCS#1, PKCS#8 or SEC1).
    pub identity: Option<(PathBuf, PathBuf)>,
    /// The name to expect in the server's certificate, in place of the host that is dialled.
    pub server_name: Option<String>,
}

type Contents = Vec<(PathBuf, Vec<u8>)>;

/// A TLS configuration that follows its files.
#[derive(Clone)]
pub struct Tls {
    files: TlsFiles,
    built: Arc<Mutex<Option<Built>>>,
}

struct Built {
    contents: [Contents; 2],
    config: Arc<ClientConfig>,
}

impl Tls {
    pub fn new(files: TlsFiles) -> Self {
        Self { files, built: Arc::default() }
    }

    pub fn server_name(&self) -> Option<&str> {
        self.files.server_name.as_deref()
    }

    /// The configuration for the files as they are now. It is the same `Arc` for as long as they do not change.
    pub fn config(&self) -> Result<Arc<ClientConfig>, FileError> {
        let identity = self.files.identity.iter().flat_map(|(certificate, key)| [certificate, key]);
        let contents = [read_all(&self.files.authorities)?, read_all(identity)?];
        let mut built = self.built.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(built) = built.as_ref().filter(|built| built.contents == contents) {
            return Ok(built.config.clone());
        }
        let config = Arc::new(build(&contents[0], &contents[1])?);
        *built = Some(Built { contents, config: config.clone() });
        Ok(config)
    }

    /// When the first certificate of the client's own chain expires.
    pub fn expiry(&self) -> Option<Timestamp> {
        Chain::from_pem(&std::fs::read(&self.files.identity.as_ref()?.0).ok()?)?.expiry()
    }

    /// The client's certificate, its key, and the authorities.
    pub fn files(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.identity.iter().flat_map(|(certificate, key)| [certificate, key]).chain(&self.files.authorities)
    }

    /// Whether this client would go on with a server at `host` that presented this chain, and if not, why.
    pub fn would_trust(&self, chain: &Chain, host: &str) -> Result<(), String> {
        let roots =
            read_all(&self.files.authorities).and_then(|files| roots(&files)).map_err(|error| error.to_string())?;
        let verifier =
            WebPkiServerVerifier::builder_with_provider(roots.into(), client_builder().crypto_provider().clone());
        let verifier = verifier.build().map_err(|error| error.to_string())?;
        let name = ServerName::try_from(self.server_name().unwrap_or(host)).map_err(|error| error.to_string())?;
        let Some((own, others)) = chain.0.split_first() else { return Ok(()) };
        verifier.verify_server_cert(own, others, &name, &[], UnixTime::now()).map(drop).map_err(|error| explain(&error))
    }
}

fn read_all<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) -> Result<Contents, FileError> {
    let mut files = Vec::new();
    for path in paths {
        match std::fs::read_dir(path) {
            Ok(entries) => files.extend(entries.flatten().map(|entry| entry.path()).filter(|path| path.is_file())),
            Err(_) => files.push(path.clone()),
        }
    }
    let read = |path: PathBuf| match std::fs::read(&path) {
        Ok(bytes) => Ok((path, bytes)),
        Err(error) => Err(FileError::new(&path, error)),
    };
    files.into_iter().map(read).collect()
}

fn certificates(path: &Path, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, FileError> {
    Chain::from_pem(pem).map(|chain| chain.0).ok_or_else(|| FileError::new(path, "not a PEM certificate"))
}

fn roots(authorities: &Contents) -> Result<RootCertStore, FileError> {
    let mut roots = RootCertStore::empty();
    for (path, pem) in authorities {
        for certificate in certificates(path, pem)? {
            roots.add(certificate).map_err(|error| FileError::new(path, error))?;
        }
    }
    if authorities.is_empty() {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    }
    Ok(roots)
}

fn build(authorities: &Contents, identity: &Contents) -> Result<ClientConfig, FileError> {
    let builder = client_builder().with_root_certificates(roots(authorities)?);
    let [(chain_path, chain), (key_path, key)] = identity.as_slice() else {
        return Ok(builder.with_no_client_auth());
    };
    let key = PrivateKeyDer::from_pem_slice(key)
        .map_err(|_| FileError::new(key_path, "not an unencrypted PEM key in PKCS#1, PKCS#8 or SEC1 form"))?;
    let key = builder.crypto_provider().key_provider.load_private_key(key);
    let key =
        key.map_err(|_| FileError::new(key_path, "not an RSA (2048 to 4096 bits), P-256, P-384 or Ed25519 key"))?;
    let identity = CertifiedKey::new(certificates(chain_path, chain)?, key);
    // Whatever else is wrong with the certificate is for the server to judge: it takes X.509 v1, which rustls does not.
    if identity.keys_match() == Err(InconsistentKeys::KeyMismatch.into()) {
        return Err(FileError::new(key_path, format!("not the key of {}", chain_path.display())));
    }
    Ok(builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity))))
}

/// A configuration that trusts nobody, for an HTTP client that must have one and will not use it.
pub fn unused_tls() -> ClientConfig {
    client_builder().with_root_certificates(RootCertStore::empty()).with_no_client_auth()
}

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but is small and needs only a C compiler")]
fn client_builder() -> rustls::ConfigBuilder<ClientConfig, rustls::WantsVerifier> {
    ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()))
        .with_safe_default_protocol_versions()
        .expect("ring supports the default TLS versions")
}

/// The TLS failure among the causes of `error`, if there is one.
pub fn tls_cause(error: &(dyn std::error::Error + 'static)) -> Option<String> {
    if let Some(tls) = error.downcast_ref::<rustls::Error>() {
        return Some(explain(tls));
    }
    // An I/O error's `source` skips the error that it wraps.
    match error.downcast_ref::<std::io::Error>().and_then(std::io::Error::get_ref) {
        Some(inner) => tls_cause(inner),
        None => tls_cause(error.source()?),
    }
}

/// Says whose certificate is at fault, which the names of TLS's errors do not.
fn explain(error: &rustls::Error) -> String {
    use AlertDescription::{
        BadCertificate, CertificateExpired, CertificateRequired, CertificateRevoked, CertificateUnknown, DecryptError,
        UnknownCA, UnsupportedCertificate,
    };
    match error {
        rustls::Error::InvalidCertificate(cause) => match cause {
            CertificateError::UnknownIssuer | CertificateError::BadSignature => {
                "the server's certificate is not signed by an authority that we trust".to_owned()
            }
            // The full text holds the present time, and would be news at every attempt.
            CertificateError::ExpiredContext { .. } => "the server's certificate has expired".to_owned(),
            CertificateError::NotValidYetContext { .. } => "the server's certificate is not valid yet".to_owned(),
            _ => format!("the server's certificate is refused: {cause}"),
        },
        rustls::Error::AlertReceived(
            alert @ (BadCertificate
            | CertificateExpired
            | CertificateRequired
            | CertificateRevoked
            | CertificateUnknown
            | DecryptError
            | UnknownCA
            | UnsupportedCertificate),
        ) => format!("the server refused our certificate ({alert:?})"),
        rustls::Error::InvalidMessage(_) => "the server does not speak TLS on this port".to_owned(),
        _ => error.to_string(),
    }
}
