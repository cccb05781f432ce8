//! A cluster's own certificate authority, and the one certificate that its nodes and agents present.

use std::time::Duration;

use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};

use crate::clock;

const DAY: Duration = Duration::from_secs(24 * 3600);
const DAYS_VALID: u32 = 3650;

/// The authority's certificate, the nodes' certificate for these names and addresses, and its key. The authority's own
/// key is not kept, so that nobody can issue another.
pub fn issue(cluster: &str, names: Vec<String>) -> Result<[String; 3]> {
    let now = std::time::UNIX_EPOCH + Duration::from_millis(clock::now().0);
    let dated = |mut params: CertificateParams, name: String| {
        params.distinguished_name.push(DnType::CommonName, name);
        // Some clock may be behind.
        (params.not_before, params.not_after) = ((now - DAY).into(), (now + DAY * DAYS_VALID).into());
        params
    };
    let mut authority = dated(CertificateParams::default(), format!("attache authority of {cluster}"));
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;

    let (mut node, key) = (dated(CertificateParams::new(names)?, cluster.to_owned()), KeyPair::generate()?);
    node.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    node.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
    node.use_authority_key_identifier_extension = true;
    Ok([authority.pem(), node.signed_by(&key, &authority)?.pem(), key.serialize_pem()])
}
