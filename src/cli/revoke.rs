use http::Method;
use serde_json::{Value, json};

use super::approvals::Flags;
use super::table;
use crate::gate;

#[derive(clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("revoked").required(true))]
pub struct Revoke {
    #[command(flatten)]
    what: gate::Revoke,
    /// List the revocations in force
    #[arg(long, group = "revoked")]
    list: bool,
    /// Lift the revocation with this id
    #[arg(long, value_name = "ID", group = "revoked")]
    lift: Option<String>,
    #[command(flatten)]
    flags: Flags,
}

impl Revoke {
    pub async fn run(self) -> Result<bool, String> {
        let mut portal = self.flags.portal.connect()?;
        let (answer, done): (Value, _) = match (&self.lift, self.list) {
            (Some(id), _) => (portal.send(Method::DELETE, &[PATH, id], None).await?, "Lifted:\n"),
            (None, true) => (portal.get(&[PATH], &[]).await?, ""),
            (None, false) => {
                (portal.send(Method::POST, &[PATH], Some(json!(self.what))).await?, "Revoked:\n")
            }
        };
        let rows = answer.get(PATH).and_then(Value::as_array);
        let rows = rows.map_or(std::slice::from_ref(&answer), Vec::as_slice);
        let keys = ["id", "kind", "value", "tenant", "by", "time", "note"];
        self.flags.output.print(&answer, || done.to_owned() + &table(&keys, rows));
        Ok(true)
    }
}

const PATH: &str = "revocations";
