//! Reads what the gate needs of an upstream's message, and leaves the rest as it was written.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::base::json::{Json, push_string};
use crate::gate::Listed;

pub(super) struct Message<'a> {
    envelope: Object<'a>,
    result: Object<'a>,
}

pub(super) struct List<'a> {
    pub of: Listed,
    key: &'static str,
    /// Each item with its name. One without a name is nobody's to use.
    items: Vec<(String, &'a str)>,
}

impl<'a> Message<'a> {
    pub fn read(bytes: &'a [u8]) -> Result<Self, String> {
        let text = str::from_utf8(bytes).map_err(|_| "it is not UTF-8")?;
        let envelope = Object::read(text).ok_or("it is not one JSON object")?;
        let result = match envelope.all("result").collect::<Vec<_>>()[..] {
            [] | ["null"] => Object::default(),
            [result] => Object::read(result).ok_or("its `result` is not an object")?,
            _ => return Err("it has `result` twice".into()),
        };
        Ok(Self { envelope, result })
    }

    pub fn is_answer(&self) -> bool {
        self.envelope.get("result").or(self.envelope.get("error")).is_some()
    }

    /// `None` also for the `null` of an error that the server could not match to a request.
    pub fn id(&self) -> Option<Json<'a>> {
        Json::parse(self.envelope.get("id")?.as_bytes()).ok().filter(|id| *id != Json::Null)
    }

    /// The id of a request from the server that asks the client for input.
    pub fn input_request_id(&self) -> Option<Json<'a>> {
        self.envelope.text("method").filter(|method| method != "ping").and_then(|_| self.id())
    }

    /// The URI in a `notifications/resources/updated`.
    pub fn updated_resource(&self) -> Option<String> {
        let method = self.envelope.text("method")?;
        let params =
            self.envelope.get("params").filter(|_| method == "notifications/resources/updated")?;
        Object::read(params)?.text("uri")
    }

    /// Whether a tool's result says that the tool failed.
    pub fn tool_error(&self) -> Option<bool> {
        let said = self.result.get("isError").map(|flag| flag == "true");
        said.or(self.is_tool_result().then_some(false))
    }

    pub fn rpc_error(&self) -> Option<i64> {
        Object::read(self.envelope.get("error")?)?.get("code")?.parse().ok()
    }

    /// The task that it hands out: in `task` up to 2025-11-25, and since then as the result itself.
    pub fn task(&self) -> Option<String> {
        match self.result.get("task") {
            Some(task) => Object::read(task)?.text("taskId"),
            None if self.result.get("resultType") == Some("\"task\"") => self.result.text("taskId"),
            None => None,
        }
    }

    /// Found by their shape, since a server may send any answer down any of a session's streams.
    pub fn lists(&self, is_asked_for: bool) -> Result<Vec<List<'a>>, String> {
        let mut lists = Vec::new();
        for (key, name, of) in LISTS.into_iter().filter(|_| is_asked_for || !self.is_tool_result())
        {
            let items: Option<Vec<&RawValue>> = match self.result.all(key).collect::<Vec<_>>()[..] {
                [] => continue,
                [items] => {
                    serde_json::from_str(items).map_err(|_| format!("`{key}` is not an array"))?
                }
                _ => return Err(format!("it has `{key}` twice")),
            };
            let named =
                |item: &'a RawValue| Some((Object::read(item.get())?.text(name)?, item.get()));
            lists.push(List {
                of,
                key,
                items: items.into_iter().flatten().filter_map(named).collect(),
            });
        }
        Ok(lists)
    }

    /// The message with these lists in place of its own, marked as one caller's.
    pub fn with(&self, lists: &[List<'_>]) -> String {
        // A list can have 32 MiB, so the text is allocated once and never copied.
        let envelope_bytes = self.envelope.0.iter().map(|(key, value)| key.len() + value.len() + 4);
        let mut text = String::with_capacity(envelope_bytes.sum::<usize>() + 64);
        text.push('{');
        for (index, (key, value)) in self.envelope.0.iter().enumerate() {
            text.extend((index > 0).then_some(','));
            push_string(&mut text, key);
            text.push(':');
            if key == "result" {
                self.push_result(&mut text, lists);
            } else {
                text.push_str(value);
            }
        }
        text + "}"
    }

    fn push_result(&self, text: &mut String, lists: &[List<'_>]) {
        text.push('{');
        for (key, value) in self.result.0.iter().filter(|(key, _)| key != "cacheScope") {
            push_string(text, key);
            text.push(':');
            match lists.iter().find(|list| list.key == key) {
                Some(list) => list.push_items(text),
                // Rights change, and the upstream does not hear of it.
                None if key == "ttlMs" && value.parse().is_ok_and(|ms: f64| ms > 60_000.0) => {
                    text.push_str("60000");
                }
                None => text.push_str(value),
            }
            text.push(',');
        }
        text.push_str(r#""cacheScope":"private"}"#);
    }

    fn is_tool_result(&self) -> bool {
        self.result.get("content").is_some_and(|content| content.starts_with('['))
    }
}

impl List<'_> {
    pub fn names(&self) -> Vec<&str> {
        self.items.iter().map(|(name, _)| name.as_str()).collect()
    }

    /// `kept` goes with [`List::names`].
    pub fn keep(&mut self, kept: &[bool]) {
        let mut kept = kept.iter();
        self.items.retain(|_| kept.next() == Some(&true));
    }

    fn push_items(&self, text: &mut String) {
        text.push('[');
        for (index, (_, item)) in self.items.iter().enumerate() {
            text.extend((index > 0).then_some(','));
            text.push_str(item);
        }
        text.push(']');
    }
}

/// An object's members in their order, each value as its text.
#[derive(Default)]
struct Object<'a>(Vec<(Cow<'a, str>, &'a str)>);

impl<'a> Object<'a> {
    fn read(text: &'a str) -> Option<Self> {
        serde_json::from_str(text).ok()
    }

    fn all(&self, key: &str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter(move |(own, _)| own == key).map(|(_, value)| *value)
    }

    fn get(&self, key: &str) -> Option<&'a str> {
        self.all(key).next()
    }

    /// None also when the key is there twice, since readers differ on which counts.
    fn text(&self, key: &str) -> Option<String> {
        self.all(key).nth(1).is_none().then(|| serde_json::from_str(self.get(key)?).ok())?
    }
}

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Object<'de> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        #[derive(serde::Deserialize)]
        struct Key<'a>(#[serde(borrow)] Cow<'a, str>);
        while let Some((Key(key), value)) = map.next_entry::<_, &RawValue>()? {
            self.0.push((key, value.get()));
        }
        Ok(self)
    }
}

/// The member that holds each kind of list, and the member that names its items.
pub(super) const LISTS: [(&str, &str, Listed); 5] = [
    ("tools", "name", Listed::Tools),
    ("prompts", "name", Listed::Prompts),
    ("resources", "uri", Listed::Resources),
    ("resourceTemplates", "uriTemplate", Listed::Templates),
    ("tasks", "taskId", Listed::Tasks),
];
