//! A certificate, and those of the authorities between it and the root.

use ring::digest::{SHA256, digest};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use x509_parser::parse_x509_certificate;

use crate::model::Timestamp;

/// It is never empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chain(pub(super) Vec<CertificateDer<'static>>);

impl Chain {
    pub fn new(certificates: Vec<CertificateDer<'static>>) -> Option<Self> {
        (!certificates.is_empty()).then_some(Self(certificates))
    }

    pub fn from_pem(pem: &[u8]) -> Option<Self> {
        Self::new(CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>().ok()?)
    }

    /// When the first of its certificates expires.
    pub fn expiry(&self) -> Option<Timestamp> {
        let ends = self.0.iter().filter_map(|der| Some(parse_x509_certificate(der).ok()?.1.validity().not_after));
        let seconds = ends.map(|end| end.timestamp()).min()?;
        Some(Timestamp(u64::try_from(seconds).unwrap_or(0).saturating_mul(1000)))
    }

    /// The common name of the authority that has signed its own certificate.
    pub fn issuer(&self) -> Option<String> {
        let (_, own) = parse_x509_certificate(self.0.first()?).ok()?;
        own.issuer().iter_common_name().next()?.as_str().ok().map(str::to_owned)
    }

    /// The beginning of the SHA-256 sum of its own certificate, as `openssl x509 -fingerprint -sha256` has it.
    pub fn fingerprint(&self) -> String {
        self.0.iter().take(1).map(|der| hex::encode(&digest(&SHA256, der).as_ref()[..8])).collect()
    }
}
