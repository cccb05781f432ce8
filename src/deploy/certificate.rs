//! A cluster's own certificate authority, and the one certificate that its nodes and agents present.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};

use crate::clock;
use crate::credentials::Chain;
use crate::nomad::Items;

/// No task reads these two. With the key, a renewed certificate needs nothing new of the clients.
const AUTHORITY_KEY: &str = "redis_ca_key";
const NAMES: &str = "redis_cert_names";

const DAY: Duration = Duration::from_secs(24 * 3600);
const YEAR: Duration = DAY.saturating_mul(365);
const CERTIFICATE_YEARS: u32 = 10;
const AUTHORITY_YEARS: u32 = 50;

fn dated(mut params: CertificateParams, name: String, years: u32) -> CertificateParams {
    let now = UNIX_EPOCH + Duration::from_millis(clock::now().0);
    params.distinguished_name.push(DnType::CommonName, name);
    // Some clock may be behind.
    (params.not_before, params.not_after) = ((now - DAY).into(), (now + YEAR * years).into());
    params
}

fn authority_name(cluster: &str) -> String {
    format!("attache authority of {cluster}")
}

fn authority(cluster: &str) -> CertificateParams {
    let mut authority = dated(CertificateParams::default(), authority_name(cluster), AUTHORITY_YEARS);
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    authority
}

/// Adds an authority, and a certificate for these names and addresses.
pub fn issue(cluster: &str, names: &[String], items: &mut Items) -> Result<()> {
    let key = KeyPair::generate()?;
    items.set("redis_ca", authority(cluster).self_signed(&key)?.pem());
    items.set(AUTHORITY_KEY, key.serialize_pem());
    renew(cluster, names, items)
}

/// Replaces the certificate and its key.
pub fn renew(cluster: &str, names: &[String], items: &mut Items) -> Result<()> {
    let key = items.get(AUTHORITY_KEY).and_then(|pem| KeyPair::from_pem(pem).ok());
    let authority =
        Issuer::new(authority(cluster), key.with_context(|| format!("the item {AUTHORITY_KEY} is no key"))?);
    let mut node = dated(CertificateParams::new(names)?, cluster.to_owned(), CERTIFICATE_YEARS);
    node.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    node.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
    node.use_authority_key_identifier_extension = true;
    let key = KeyPair::generate()?;
    items.set("redis_cert", node.signed_by(&key, &authority)?.pem());
    items.set("redis_key", key.serialize_pem());
    items.set(NAMES, names.join(" "));
    Ok(())
}

pub fn chain(items: &Items) -> Option<Chain> {
    Chain::from_pem(items.get("redis_cert")?.as_bytes())
}

/// The operator has not put a certificate of another authority in its place.
pub fn is_ours(cluster: &str, items: &Items) -> bool {
    items.has(AUTHORITY_KEY) && chain(items).and_then(|chain| chain.issuer()) == Some(authority_name(cluster))
}

/// Why a certificate of ours is due to be renewed, if it is.
pub fn why_renew(names: &[String], items: &Items) -> Option<String> {
    let has = |name: &&String| items.get(NAMES).is_some_and(|known| known.split(' ').any(|known| known == *name));
    let expiry = chain(items)?.expiry().filter(|expiry| expiry.since(clock::now()) < YEAR);
    let lacking = names.iter().find(|name| !has(name));
    expiry.map(|expiry| format!("expires at {expiry}")).or(lacking.map(|name| format!("does not name {name}")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::credentials::{Tls, TlsFiles};

    #[test]
    fn a_renewed_certificate_is_trusted_by_the_clients_of_the_first() {
        let (mut items, names) = (Items::default(), ["10.0.0.1".to_owned(), "10.0.0.2".to_owned()]);
        issue("cache", &names[..1], &mut items).unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, items.get("redis_ca").unwrap()).unwrap();
        let client = Tls::new(TlsFiles { authorities: vec![file.path().into()], ..TlsFiles::default() });
        assert!(is_ours("cache", &items) && client.would_trust(&chain(&items).unwrap(), &names[1]).is_err());
        assert_eq!(why_renew(&names, &items).as_deref(), Some("does not name 10.0.0.2"));

        renew("cache", &names, &mut items).unwrap();
        assert_eq!(client.would_trust(&chain(&items).unwrap(), &names[1]), Ok(()));
        assert_eq!(why_renew(&names, &items), None);

        let mut old = dated(CertificateParams::default(), "other".into(), 0);
        old.not_after = (UNIX_EPOCH + Duration::from_millis(clock::now().0) + DAY).into();
        items.set("redis_cert", old.self_signed(&KeyPair::generate().unwrap()).unwrap().pem());
        assert!(why_renew(&names, &items).unwrap().starts_with("expires at") && !is_ours("cache", &items));
    }
}
