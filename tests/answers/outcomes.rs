//! The second audit line of a call, and the ticket that allows writing it.

use serde_json::{Value, json};
use toolgate::denial::Reason;

use crate::cast::*;
use crate::door::{Answer, Door, EVENTS, JSON};

async fn ending(door: &Door) -> Value {
    let line = door.outcome().await;
    let keys = ["status", "tool_error", "rpc_error", "failure"].into_iter();
    keys.filter_map(|key| Some((key, line.get(key)?.clone()))).collect()
}

#[tokio::test]
async fn an_outcome_tells_the_status_and_who_reported_an_error() {
    let door = Door::new(world("{}"));
    for kind in [JSON, EVENTS] {
        let said = json!([{"type": "text", "text": "Lovelace"}]);
        let error = r#"{"id":7,"error":{"code":-32602,"message":"Lovelace"}}"#;
        for (answer, expected) in [
            (
                Answer::result(kind, json!({"content": said})),
                json!({"status": 200, "tool_error": false}),
            ),
            (
                Answer::result(kind, json!({"content": said, "isError": true})),
                json!({"status": 200, "tool_error": true}),
            ),
            (Answer::result(kind, json!({})), json!({"status": 200})),
            (
                Answer { status: 400, ..Answer::of(kind, error) },
                json!({"status": 400, "rpc_error": -32602}),
            ),
            (
                Answer { status: 503, ..Answer::new("text/plain", "Lovelace") },
                json!({"status": 503}),
            ),
        ] {
            door.pass(bob(CONSUMER), answer).await;
            assert_eq!(ending(&door).await, expected);
        }
    }
    assert!(!door.world.read("audit.jsonl").contains("Lovelace"));
}

#[tokio::test]
async fn a_call_without_a_whole_answer_says_why_and_how_long_it_took() {
    let door = Door::new(world("{}"));
    let follower = door.follow(bob(CONSUMER)).await;
    door.clock.step(3);
    drop(follower);
    assert_eq!(ending(&door).await, json!({"failure": "cancelled"}));
    assert_eq!(door.outcome().await["duration_us"], 3_000_000);

    let reply = door.follow(bob(CONSUMER)).await.fail(&Reason::UpstreamTimeout.into());
    assert_eq!((reply.status, ending(&door).await), (504, json!({"failure": "upstream_timeout"})));
}

#[tokio::test]
async fn a_client_that_leaves_once_it_has_its_answer_did_not_cancel() {
    let door = Door::new(world("{}"));
    let headers = [(http::header::CONTENT_TYPE, EVENTS.parse().unwrap())].into_iter().collect();
    for (message, failure) in [
        (r#"{"method":"notifications/progress"}"#, json!("cancelled")),
        (r#"{"id":7,"result":{}}"#, Value::Null),
    ] {
        let mut follower = door.follow(bob(CONSUMER)).await;
        follower.head(200, &headers).await.unwrap();
        follower.body(Answer::of(EVENTS, message).body.into(), false).await.unwrap();
        drop(follower);
        assert_eq!(ending(&door).await["failure"], failure);
    }
}

#[tokio::test]
async fn a_ticket_is_no_credential_outlives_its_token_and_cannot_be_altered() {
    let (door, other) = (Door::new(world("{}")), Door::new(world("{}")));
    let wire = bob(CONSUMER).wire(&door.world, door.clock.now(), None);
    let ticket = door.gate.ticket(&door.gate.check(&wire.request()).await.exchange().unwrap());
    assert!(!ticket.contains(wire.header("authorization").rsplit('.').next().unwrap()));
    door.clock.step(3600);
    assert_eq!(door.gate.redeem(&ticket).unwrap().token.subject, "bob");

    let altered = crate::support::peers::replaced(&ticket, CONSUMER, ADMIN);
    for refused in [door.gate.redeem(&altered), door.gate.redeem(""), other.gate.redeem(&ticket)] {
        assert_eq!(refused.err().unwrap().reason, Reason::AnswerWithheld);
    }
}
