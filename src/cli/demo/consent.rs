//! The demo's destructive call, which waits for a person.

use std::time::Duration;

use http::Method;
use serde_json::json;

use super::scenes::{Scene, call};
use super::stage::{DELETE, Stage};
use crate::approval::Status;
use crate::denial::Reason;
use crate::dev::client::Response;
use crate::serve::portal::view::Approval;

/// Makes the call, and gives its request.
pub async fn ask(stage: &Stage) -> Result<(Scene, Approval), String> {
    let response = delete(stage, CUSTOMER).await?;
    let id = response.header("x-toolgate-approval").ok_or_else(|| {
        format!("the destructive call did not wait: {} {}", response.status, response.body)
    })?;
    let request = stage.alice()?.get(&["approvals", id], &[]).await?;
    Ok((waiting("A destructive call: acme:crm:delete_customer", response), request))
}

pub async fn approve_by_api(stage: &Stage, request: &Approval) -> Result<[Scene; 2], String> {
    let (path, once) = (["approvals", &request.id, "grant"], json!({"scope": "once"}));
    let _: Approval = stage.alice()?.send(Method::POST, &path, Some(once)).await?;
    let other = delete(stage, "cus_1").await?;
    Ok([
        waiting("alice approves it through the API. The agent tries another customer", other),
        Scene::new("The approved call, repeated exactly", delete(stage, CUSTOMER).await?, None),
    ])
}

/// Repeats the call once a person has answered. None if the request ran out.
pub async fn await_answer(stage: &Stage, request: &Approval) -> Result<Option<Scene>, String> {
    let mut portal = stage.alice()?;
    let (title, expected) = loop {
        let current: Approval = portal.get(&["approvals", &request.id], &[]).await?;
        match current.status {
            Status::Requested => tokio::time::sleep(Duration::from_millis(300)).await,
            Status::Granted => break ("You approved it, so the agent repeats the call", None),
            Status::Denied => {
                break ("You denied it, but the agent tries again", Some(Reason::ApprovalDenied));
            }
            Status::Consumed | Status::Revoked | Status::Expired => return Ok(None),
        }
    };
    Ok(Some(Scene::new(title, delete(stage, CUSTOMER).await?, expected)))
}

async fn delete(stage: &Stage, customer: &str) -> Result<Response, String> {
    let arguments = json!({"customer_id": customer, "reason": "Asked to be forgotten"});
    call(&mut stage.agent()?, DELETE, arguments).await
}

fn waiting(title: &'static str, response: Response) -> Scene {
    let waits = response.header("x-toolgate-approval").is_some();
    let mut scene = Scene::new(title, response, Some(Reason::ApprovalRequired));
    if waits {
        scene.why = "the call was not made; the agent got a link for its approver, alice".into();
    }
    scene
}

const CUSTOMER: &str = "cus_4821";
