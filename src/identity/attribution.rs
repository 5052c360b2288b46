//! Attributes a token to a person or to an agent, from its client and its RFC 8693 actors.

use std::iter::successors;

use super::{AGENT_PERSONA, Agents, Issuer, Standing};
use crate::base::json::Json;
use crate::denial::{Denial, Reason};

pub(super) struct Attribution {
    /// The first agent that the token names, otherwise its client.
    pub client: Option<String>,
    pub standing: Standing,
    /// Further clients that the token names. Their limits and revocations apply too.
    pub other_clients: Vec<NamedClient>,
}

pub(super) struct NamedClient {
    pub id: String,
    pub standing: Standing,
}

impl Attribution {
    pub fn from_claims(
        claims: &Json<'_>,
        has_agent_role: bool,
        issuer: &Issuer,
        agents: &Agents,
    ) -> Result<Self, Denial> {
        let ids = issuer.claims.client.one_per_path(claims)?;
        let mut clients: Vec<_> = ids
            .into_iter()
            .map(|id| NamedClient { standing: agents.standing(issuer, &id), id })
            .collect();

        // RFC 8693 section 4.1 makes prior actors informational. They count only while no agent is
        // found, so that a further token exchange cannot hide one.
        for actor in successors(get_actor(claims), |actor| get_actor(actor)) {
            clients.extend(find_agent(actor, issuer, agents)?);
            if clients.iter().any(|client| client.standing.is_agent()) {
                break;
            }
        }

        let index = clients.iter().position(|client| client.standing.is_agent()).unwrap_or(0);
        let primary = (index < clients.len()).then(|| clients.remove(index));
        let (client, standing) = primary.map(|client| (client.id, client.standing)).unzip();
        clients.retain(|other| Some(&other.id) != client.as_ref());
        let standing = match standing {
            None | Some(Standing::Person) if has_agent_role => Standing::Unregistered,
            standing => standing.unwrap_or(Standing::Person),
        };
        Ok(Self { client, standing, other_clients: clients })
    }
}

pub(super) fn get_actor<'j, 'a>(claims: &'j Json<'a>) -> Option<&'j Json<'a>> {
    claims.get("act").filter(|actor| !matches!(actor, Json::Null))
}

/// Returns the agent that one `act` object names by client id, by service account or by role.
fn find_agent(
    actor: &Json<'_>,
    issuer: &Issuer,
    agents: &Agents,
) -> Result<Option<NamedClient>, Denial> {
    if !matches!(actor, Json::Object(_)) {
        return Err(Reason::TokenClaimInvalid.because("`act` must be an object"));
    }
    let paths = &issuer.claims;
    let mut names = paths.client.one_per_path(actor)?;
    names.extend(paths.subject.one(actor)?);
    // These identify an actor whatever the issuer's `claims` map.
    names.extend(["client_id", "sub"].iter().filter_map(|key| actor.str_at(key)).map(String::from));

    let find = |id: String| Some(NamedClient { standing: agents.find_client(issuer, &id)?, id });
    let by_client_id = names.iter().cloned().find_map(find);
    let agent = by_client_id.or_else(|| {
        names.iter().find_map(|name| find(agents.find_client_id_by_subject(issuer, name)?))
    });
    if agent.is_some() {
        return Ok(agent);
    }
    let is_agent_role =
        |role: &String| issuer.personas.get(role).unwrap_or(role).as_str() == AGENT_PERSONA;
    let has_agent_role = paths.roles.all(actor)?.iter().any(is_agent_role);
    let id = names.into_iter().next().unwrap_or_default();
    Ok(has_agent_role.then_some(NamedClient { id, standing: Standing::Unregistered }))
}
