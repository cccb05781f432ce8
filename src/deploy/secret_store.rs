//! Reads and edits a job's secret, in Nomad or in Vault.

use anyhow::{Result, bail};

use super::secrets::{self, ATTEMPTS};
use super::site::{Site, backup_id, default_secrets_path};
use super::variables::Variables;
use crate::nomad::Items;
use crate::vault::Vault;

pub struct SecretStore<'a> {
    site: &'a Site,
    vault: Option<Vault>,
    pub path: String,
}

/// A secret as an edit found it and left it. Its `modify_index` is its revision, which in Vault is its version.
pub struct Edit {
    before: Items,
    pub after: Items,
}

impl<'a> SecretStore<'a> {
    /// That of the cluster's job, under these variables.
    pub fn of_cluster(site: &'a Site, variables: &Variables) -> Result<Self> {
        if variables.text("secrets_from") != "vault" {
            return Ok(Self { site, vault: None, path: secrets::path(site, variables) });
        }
        let parts = ["secret/data", variables.text("namespace"), &site.name.id];
        let path = match variables.text("secrets_path") {
            "" => parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("/"),
            own => own.to_owned(),
        };
        Ok(Self { site, vault: Some(Vault::of_operator()?.within(variables.text("vault_namespace"))), path })
    }

    /// That of the backup job, which has copies of some items, if the cluster has one.
    pub fn of_backup(site: &'a Site) -> Option<Self> {
        let has_one = site.backup_job.is_some() || !site.variables.text("backup_to").is_empty();
        has_one.then(|| Self { site, vault: None, path: default_secrets_path(&backup_id(&site.name.id)) })
    }

    pub async fn read(&self) -> Result<Items> {
        let Some(vault) = &self.vault else { return Ok(self.site.api.items(&self.path).await?) };
        let secret = vault.read(&self.path).await?;
        let texts = secret.items.into_iter().filter_map(|(name, value)| Some((name, value.as_str()?.to_owned())));
        Ok(Items { modify_index: secret.version, items: texts.collect() })
    }

    /// Writes the items if the secret is still as they were read from it. Tells whether it did.
    async fn write(&self, items: &Items) -> Result<bool> {
        let Some(vault) = &self.vault else { return Ok(self.site.api.put_items(&self.path, items).await?) };
        // It may hold more than texts.
        let mut secret = vault.read(&self.path).await?;
        secret.items.extend(items.items.iter().map(|(name, text)| (name.clone(), text.as_str().into())));
        Ok(secret.version == items.modify_index && vault.write(&self.path, &secret).await?)
    }

    /// Changes the secret by check-and-set. A change that changes nothing is not written.
    pub async fn edit(&self, change: impl Fn(&mut Items) -> Result<()>) -> Result<Edit> {
        for _ in 0..ATTEMPTS {
            let before = self.read().await?;
            let mut after = before.clone();
            change(&mut after).map_err(|error| error.context(format!("{} is left as it is", self.path)))?;
            if after == before {
                return Ok(Edit { before, after });
            } else if self.write(&after).await? {
                return Ok(Edit { before, after: Items { modify_index: self.read().await?.modify_index, ..after } });
            }
        }
        bail!("{} kept changing while it was being written; find its other writer", self.path)
    }

    /// Takes an edit back, unless the secret has been changed since. Tells whether it did.
    pub async fn undo(&self, Edit { before, after }: &Edit) -> Result<bool> {
        Ok(before != after
            && self.read().await? == *after
            && self.write(&Items { modify_index: after.modify_index, ..before.clone() }).await?)
    }
}
