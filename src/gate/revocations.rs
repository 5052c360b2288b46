//! Revoking access, and lifting a revocation.

use serde::Deserialize;
use serde_json::json;

use super::Desk;
use super::changes::actor;
use crate::base::crypto::Digest;
use crate::base::names::excerpt;
use crate::denial::{Denial, Reason};
use crate::identity::{Revocation, Revoked};
use crate::store::Entry;

/// What to revoke. It names exactly one of the first four.
#[derive(Default, Deserialize, serde::Serialize, clap::Args)]
#[serde(default, deny_unknown_fields)]
pub struct Revoke {
    /// An agent, by its client id
    #[arg(long, value_name = "CLIENT_ID", group = "revoked")]
    pub agent: Option<String>,
    /// A person or service account, by its subject
    #[arg(long, group = "revoked")]
    pub subject: Option<String>,
    /// One token, by its `jti`
    #[arg(long, value_name = "JTI", group = "revoked")]
    pub token_id: Option<String>,
    /// A DPoP key or a client certificate, by its SHA-256 thumbprint
    #[arg(long, group = "revoked", allow_hyphen_values = true)]
    pub thumbprint: Option<String>,
    /// The issuer that knows it by this name [default: your own]
    #[arg(long)]
    pub issuer: Option<String>,
    /// Only in this tenant [default: your own; for an admin, all]
    #[arg(long)]
    pub tenant: Option<String>,
    /// Why, for the audit log
    #[arg(long)]
    pub note: Option<String>,
}

impl Desk {
    /// Those in force within the caller's reach, latest first.
    pub fn revocations(&self) -> Result<Vec<Revocation>, Denial> {
        self.check_revoker(Some(&self.token().issuer.name), self.default_tenant().as_deref())?;
        let entries = self.gate.store.registry.all();
        let entries = entries.iter().filter(|entry| entry.key.starts_with(Revocation::PREFIX));
        let mut all: Vec<_> = entries
            .filter_map(|entry| Revocation::deserialize(&entry.value).ok())
            .filter(|found| self.is_shown(found))
            .collect();
        all.sort_by_key(|revocation| std::cmp::Reverse(revocation.time));
        Ok(all)
    }

    pub async fn revoke(&self, asked: Revoke) -> Result<Revocation, Denial> {
        let (kind, value) = asked.target()?;
        let Revoke { issuer, tenant, note, .. } = asked;
        let own = &self.token().issuer;
        let tenant = tenant.or_else(|| self.default_tenant());
        let is_everywhere = kind == Revoked::Key
            && issuer.is_none()
            && self.check_revoker(None, tenant.as_deref()).is_ok();
        let issuer = (!is_everywhere).then(|| issuer.unwrap_or_else(|| own.name.clone()));
        self.check_revoker(issuer.as_deref(), tenant.as_deref())?;
        let (by, time) = (self.token().subject.clone(), self.gate.now());
        let revocation = Revocation { kind, value, issuer, tenant, note, by, time, lifted: false };
        self.check_effect(&revocation)?;
        self.write_revocation(revocation).await
    }

    /// Refuses one that would stop nobody, or lock out those who could lift it.
    fn check_effect(&self, revocation: &Revocation) -> Result<(), Denial> {
        let Revocation { kind, value, issuer, tenant, note, .. } = revocation;
        let mut texts = [Some(value), tenant.as_ref(), note.as_ref()].into_iter().flatten();
        texts
            .all(|text| (1..=MAX_TEXT_BYTES).contains(&text.len()))
            .ok_or(invalid("names and the note are 1 to 2048 bytes long"))?;
        tenant.iter().all(|tenant| tenant != "*").ok_or(invalid("leave `tenant` out for all"))?;
        let Some(name) = issuer else { return Ok(()) };
        let identity = &self.snapshot.identity;
        let issuer = (identity.issuers.named(name))
            .ok_or_else(|| invalid(format!("`{}` is not in `issuers`", excerpt(name))))?;
        if *kind != Revoked::Agent {
            return Ok(());
        }
        (!self.is_portals_client(name, value))
            .ok_or(invalid("people reach the portal through this client; revoke a subject"))?;
        let standing = identity.agents.standing(issuer, value);
        let both = standing.registration().zip(tenant.as_ref());
        both.is_none_or(|(agent, tenant)| agent.tenant == *tenant)
            .ok_or(invalid("this agent belongs to another tenant"))
    }

    pub(super) fn is_portals_client(&self, issuer: &str, client_id: &str) -> bool {
        let own = self.token();
        (own.issuer.name == issuer && own.client.as_deref() == Some(client_id))
            || self.snapshot.portal.iter().any(|portal| portal.is_own_client(issuer, client_id))
    }

    /// Giving access back is for admins.
    pub async fn lift(&self, id: &str) -> Result<Revocation, Denial> {
        let is_admin = self.snapshot.access.is_admin(self.token());
        is_admin.ok_or(Reason::RoleForbids.because("only an admin lifts a revocation"))?;
        let entry = self.gate.store.registry.get(&[Revocation::PREFIX, id].concat());
        let found = entry.and_then(|entry| Revocation::deserialize(&entry.value).ok());
        let found = found.filter(|found| self.is_shown(found)).ok_or(Reason::EntryUnknown)?;
        Reason::AuditUnavailable.unless(self.gate.audit.is_healthy())?;
        let (by, time) = (self.token().subject.clone(), self.gate.now());
        self.write_revocation(Revocation { by, time, lifted: true, ..found }).await
    }

    async fn write_revocation(&self, revocation: Revocation) -> Result<Revocation, Denial> {
        let Revocation { kind, value, issuer, tenant, note, lifted, .. } = &revocation;
        let (id, registry) = (revocation.id(), &self.gate.store.registry);
        let key = [Revocation::PREFIX, &id].concat();
        let known = registry.get(&key).map_or(0, |entry| entry.version);
        let version = self.gate.version_after(known, !lifted);
        let written = self.gate.register(Entry { key, version, value: json!(revocation) }).await;
        let members = json!({
            "revocation_id": id, "status": if *lifted { "lifted" } else { "revoked" },
            "revoked": kind, "value": value, "issuer": issuer, "tenant": tenant, "note": note,
            "by": actor(self.token()),
        });
        self.gate.record_attempt("revocation", members, written.as_ref().err()).await;
        written.map(|()| revocation)
    }

    fn is_shown(&self, Revocation { issuer, tenant, lifted, .. }: &Revocation) -> bool {
        !lifted && self.check_revoker(issuer.as_deref(), tenant.as_deref()).is_ok()
    }

    /// None for an admin.
    fn default_tenant(&self) -> Option<String> {
        self.token().tenant.clone().filter(|_| !self.snapshot.access.is_admin(self.token()))
    }

    fn check_revoker(&self, issuer: Option<&str>, tenant: Option<&str>) -> Result<(), Denial> {
        self.snapshot.access.may_revoke(self.token(), issuer, tenant).ok_or(
            Reason::RoleForbids
                .because("admins and security officers revoke, within their tenants"),
        )
    }
}

impl Revoke {
    fn target(&self) -> Result<(Revoked, String), Denial> {
        // Envoy and openssl print a certificate's in hex.
        let thumbprint = self.thumbprint.as_ref().map(|text| {
            let digest = Digest::from_base64url(text).or(Digest::from_hex(&text.replace(':', "")));
            digest.ok_or(invalid("`thumbprint` must be a SHA-256 digest, in base64url or hex"))
        });
        let named = [
            (Revoked::Agent, self.agent.clone()),
            (Revoked::Subject, self.subject.clone()),
            (Revoked::Token, self.token_id.clone()),
            (Revoked::Key, thumbprint.transpose()?.map(|digest| digest.to_string())),
        ];
        let mut named = named.into_iter().filter_map(|(kind, value)| Some((kind, value?)));
        match (named.next(), named.next()) {
            (Some(target), None) => Ok(target),
            _ => Err(invalid("name one of `agent`, `subject`, `token_id` and `thumbprint`")),
        }
    }
}

fn invalid(cause: impl Into<std::borrow::Cow<'static, str>>) -> Denial {
    Reason::RequestInvalid.because(cause)
}

const MAX_TEXT_BYTES: usize = 2048;
