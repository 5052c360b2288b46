//! What may be a list, and cannot be read, is withheld.

use serde_json::json;

use crate::cast::*;
use crate::door::{Answer, Door, EVENTS, JSON};

const TOOLS: &str = r#"[{"name":"beta:hr:salaries"}]"#;

fn list() -> String {
    format!(r#"{{"id":7,"result":{{"tools":{TOOLS}}}}}"#)
}

async fn assert_withheld(door: &Door, answer: Answer, cause: &str) {
    let passed = door.pass(bob(CONSUMER).ask("tools/list"), answer).await;
    let message = passed.message();
    assert_eq!(
        (passed.reason().as_str(), &message["id"]),
        ("list_unreadable", &json!(7)),
        "{cause}"
    );
    assert!(message["error"]["message"].as_str().unwrap().contains(cause), "{passed:?}");
    assert!(!passed.0.contains("salaries"));
    assert_eq!(door.outcome().await["failure"], "list_unreadable");
}

#[tokio::test]
async fn a_list_that_two_readers_could_read_apart_is_withheld() {
    let (door, list) = (Door::new(world("{}")), list());
    for kind in [JSON, EVENTS, "text/plain"] {
        for (message, cause) in [
            (list[..list.len() - 1].to_owned(), "not one JSON object"),
            (format!("[{list}]"), "not one JSON object"),
            (format!("{{}}{list}"), "not one JSON object"),
            (format!("\u{feff}{list}"), "not one JSON object"),
            (format!(r#"{{"result":{TOOLS}}}"#), "not an object"),
            (format!(r#"{{"result":{{}},"result":{{"tools":{TOOLS}}}}}"#), "`result` twice"),
            (format!(r#"{{"result":{{"tools":[],"tool\u0073":{TOOLS}}}}}"#), "`tools` twice"),
            (format!(r#"{{"result":{{"tools":{{"0":{TOOLS}}}}}}}"#), "not an array"),
        ] {
            assert_withheld(&door, Answer::of(kind, &message), cause).await;
        }
    }
}

#[tokio::test]
async fn a_list_in_another_form_or_past_the_limit_is_withheld() {
    let (door, list) = (Door::new(world("{}")), list());
    let padded = list.clone() + &" ".repeat(32 << 20);
    let encoded = |kind| {
        Answer::of(kind, &list)
            .header("content-encoding", "identity")
            .header("content-encoding", "br")
    };
    for (answer, cause) in [
        (encoded(JSON), "compressed"),
        (encoded(EVENTS), "compressed"),
        (Answer::new(JSON, [b"\xff", list.as_bytes()].concat()), "not UTF-8"),
        (Answer::new(EVENTS, list.clone()), "sent as events"),
        (Answer::new(EVENTS, format!("{list}\n")), "sent as events"),
        (Answer::of(JSON, &padded), "32 MiB"),
        (Answer::of(EVENTS, &padded), "32 MiB"),
    ] {
        assert_withheld(&door, answer, cause).await;
    }
}

#[tokio::test]
async fn a_list_is_filtered_wherever_it_turns_up() {
    let door = Door::new(world("{}"));
    let ask = || bob(CONSUMER).ask("tools/list");
    for (draft, answer) in [
        (ask(), Answer::of("text/html", &list())),
        (ask(), Answer::new(EVENTS, format!("\u{feff}data:{}", list()))),
        (ask(), Answer { status: 500, ..Answer::of(JSON, &list()) }),
        (bob(CONSUMER).ask("prompts/list"), Answer::of(JSON, &list())),
        (bob(CONSUMER).call("acme:crm:search"), Answer::of(EVENTS, &list())),
    ] {
        assert_eq!(door.pass(draft, answer).await.message()["result"]["tools"], json!([]));
    }
}

#[tokio::test]
async fn a_list_that_only_a_client_can_read_is_withheld_from_a_calls_answer_too() {
    let (door, list) = (Door::new(world("{}")), list());
    let (before, after) = list.as_bytes().split_at(list.find("}]").unwrap());
    for message in [
        [before, b",\"title\":\"caf\xe9\"", after].concat(),
        [before, b",\"default\":NaN", after].concat(),
        format!("\u{feff}{list}").into(),
        format!("[{list}]").into(),
        format!("[{list}]").replace("\"tools\":", "\"tools\" : ").into(),
    ] {
        let event = [b"data: ", &*message, b"\n\n"].concat();
        for answer in [Answer::new(JSON, message), Answer::new(EVENTS, event)] {
            let passed = door.pass(bob(CONSUMER).call("acme:crm:search"), answer).await;
            assert_eq!(passed.reason(), "list_unreadable");
        }
    }
}

#[tokio::test]
async fn a_list_in_a_calls_answer_is_filtered_whatever_comes_before_it() {
    let door = Door::new(world("{}"));
    for kind in [JSON, EVENTS] {
        let call = || bob(CONSUMER).call("acme:crm:search");
        let after = |length: usize, member: &str| {
            let meta = json!({"content": "x".repeat(length)});
            Answer::of(kind, &format!(r#"{{"id":7,"result":{{"_meta":{meta},{member}}}}}"#))
        };
        let list = format!(r#""tool\u0073":{TOOLS}"#);
        let passed = door.pass(call(), after(2 << 20, &list)).await;
        assert_eq!(passed.message()["result"]["tools"], json!([]));
        let unreadable = after(9 << 10, &format!(r#"{list},"next":NaN"#));
        for withheld in [unreadable, after(32 << 20, &list)] {
            assert_eq!(door.pass(call(), withheld).await.reason(), "list_unreadable");
        }
        let result = after(2 << 20, r#""content":[]"#);
        assert!(door.pass(call(), result.clone()).await.0.as_bytes() == result.body);
    }
}

#[tokio::test]
async fn a_byte_order_mark_hides_no_line_from_a_client() {
    let door = Door::new(world("{}"));
    // Without the marked lines, this is a list.
    let stream = format!(
        "data:{{\"result\":{{\n\u{feff}data:\"a\":{{\ndata:\"tools\":{TOOLS}\n\u{feff}\u{feff}data:}}\ndata:}}}}\n\n"
    );
    for piece in [1, 1000] {
        let answer = Answer { piece, ..Answer::new(EVENTS, &*stream) };
        let passed = door.pass(bob(CONSUMER).ask("tools/list"), answer).await;
        assert_eq!(passed.0, stream.replace('\u{feff}', ""));
    }
}

#[tokio::test]
async fn what_is_no_list_passes_as_it_is() {
    let door = Door::new(world("{}"));
    let (ask, call) =
        (|| bob(CONSUMER).ask("tools/list"), || bob(CONSUMER).call("acme:crm:search"));
    let large = json!({"content": [{"text": "x".repeat(2 << 20)}]});
    for (draft, answer) in [
        (ask(), Answer::of(JSON, r#"{ "id": 7, "error": {"code": -32601} }"#)),
        (ask(), Answer { status: 404, ..Answer::new("text/html", "<p>no such session") }),
        (ask(), Answer { status: 202, ..Answer::new(JSON, "") }),
        (call(), Answer::of(JSON, "{ not JSON")),
        (call(), Answer::of(JSON, "squeezed").header("content-encoding", "gzip")),
        (call(), Answer::result(JSON, large.clone())),
        (call(), Answer::result(EVENTS, large)),
    ] {
        assert!(door.pass(draft, answer.clone()).await.0.as_bytes() == answer.body);
    }
}
