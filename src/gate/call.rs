//! What a request asks for, in the catalog's terms, whichever protocol it came in.

mod saved;

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};

use prometheus::IntCounter;

pub use self::saved::SavedCall;
use crate::approval::Exact;
use crate::base::crypto::Digest;
use crate::base::json::Json;
use crate::base::names::excerpt;
use crate::call::mcp::{Action, Awaits, Message, State};
use crate::call::rest::RestCall;
use crate::call::{Protocol, Request, Server, check_framing};
use crate::catalog::{Catalog, Kind, Offer, Schema, Tool};
use crate::denial::{Denial, Reason};
use crate::identity::Token;

pub struct Call<'a> {
    /// The JSON-RPC id, for a refusal to echo.
    pub id: Option<Json<'a>>,
    /// The MCP method, where there is one.
    pub method: Option<Cow<'a, str>>,
    /// The name as the caller sent it.
    pub name: Option<Cow<'a, str>>,
    pub uris: Vec<Cow<'a, str>>,
    /// The entries that it uses, each with the index of its URI. None for housekeeping.
    entries: Vec<(&'a Arc<Tool>, usize)>,
    pub arguments: Option<Json<'a>>,
    canonical: OnceLock<(String, Digest)>,
    body_bytes: usize,
    pub path_parameters: Json<'a>,
    pub schema: Option<&'a Schema>,
    pub state: State<'a>,
    pub body_unread: bool,
    pub alias_uses: Option<&'a IntCounter>,
    /// Policy allowed it earlier, and cannot be evaluated again on what was saved of it.
    pub skips_policy: bool,
    /// Why it is no call at all. Only an identified caller is told.
    pub fault: Option<Denial>,
}

impl<'a> Call<'a> {
    fn new(body_bytes: usize) -> Self {
        Self {
            id: None,
            method: None,
            name: None,
            uris: Vec::new(),
            entries: Vec::new(),
            arguments: None,
            canonical: OnceLock::new(),
            body_bytes,
            path_parameters: Json::EMPTY_OBJECT,
            schema: None,
            state: State::default(),
            body_unread: false,
            alias_uses: None,
            skips_policy: false,
            fault: None,
        }
    }

    pub fn read(
        request: &Request<'a>,
        server: &Server,
        below: &'a str,
        catalog: &'a Catalog,
    ) -> Self {
        let mut call = Self::new(request.body.len());
        let read =
            catalog.offer(server).ok_or(Reason::ServerUnknown.into()).and_then(
                |offer| match server.protocol {
                    Protocol::Mcp => call.read_mcp(request, offer),
                    Protocol::Rest => {
                        if request.accepts_events() {
                            call.state.awaits = match request.method {
                                "GET" => Awaits::Stream,
                                _ => Awaits::Anything,
                            };
                        }
                        call.read_rest(RestCall::read(request, below, server)?, offer)
                    }
                },
            );
        call.fault = check_framing(request).and(read).err();
        call
    }

    fn read_mcp(&mut self, request: &Request<'a>, offer: &'a Offer) -> Result<(), Denial> {
        let Message { id, method, action, state } = Message::read(request);
        (self.id, self.method, self.state) = (id, method, state);
        self.resolve_action(action?, offer)
    }

    fn resolve_action(&mut self, action: Action<'a>, offer: &'a Offer) -> Result<(), Denial> {
        let (kind, name, arguments) = match action {
            Action::Housekeeping => return Ok(()),
            Action::Resources(uris) => return self.find_resources(uris, offer),
            Action::Tool { name, arguments } => (Kind::Tool, name, arguments),
            Action::Prompt { name, arguments } => (Kind::Prompt, name, arguments),
        };
        let named = offer.named(kind, &name);
        (self.name, self.arguments) = (Some(name), Some(arguments));
        let named = named.ok_or(Reason::ToolUnknown)?;
        self.entries.push((&named.tool, 0));
        (self.schema, self.alias_uses) = (named.tool.schema.as_ref(), named.alias_uses.as_ref());
        Ok(())
    }

    fn find_resources(&mut self, uris: Vec<Cow<'a, str>>, offer: &'a Offer) -> Result<(), Denial> {
        self.uris = uris;
        for (index, uri) in self.uris.iter().enumerate() {
            let known = self.entries.len();
            self.entries.extend(offer.resources(uri).map(|tool| (tool, index)));
            Reason::ToolUnknown.unless(self.entries.len() > known)?;
        }
        Ok(())
    }

    fn read_rest(&mut self, call: RestCall<'a>, offer: &'a Offer) -> Result<(), Denial> {
        let operation =
            offer.operation(&call).inspect_err(|_| self.name = Some(excerpt(call.path).into()))?;
        self.entries.push((operation.tool, 0));
        (self.schema, self.body_unread) = (operation.schema, call.body_unread);
        self.path_parameters = operation.path_parameters(call.path);
        self.arguments = Some(operation.arguments(call)?);
        Ok(())
    }

    pub fn uses(&self) -> impl Iterator<Item = (&'a Arc<Tool>, Option<&str>)> {
        self.entries.iter().map(|&(tool, index)| (tool, self.uris.get(index).map(|uri| &**uri)))
    }

    /// The arguments in canonical form, and its digest.
    pub fn digested_arguments(&self) -> Option<(&str, Digest)> {
        let arguments = self.arguments.as_ref()?;
        let (text, digest) = self.canonical.get_or_init(|| {
            let text = arguments.canonical_of_about(self.body_bytes);
            let digest = Digest::of(text.as_bytes());
            (text, digest)
        });
        Some((text, *digest))
    }

    /// What an approval of this call is tied to, outside any conversation.
    pub fn exact<'s>(&'s self, token: &'s Token, server: &'s Server) -> Exact<'s> {
        let (arguments, arguments_digest) =
            self.digested_arguments().unwrap_or_else(|| ("{}", Digest::of(b"{}")));
        Exact {
            token,
            server,
            method: self.method.as_deref(),
            uses: self.uses().map(|(tool, uri)| (&**tool, uri)).collect(),
            arguments,
            arguments_digest,
            input_responses: Exact::upstream_responses(self.state.input_responses.as_ref()),
            conversation: None,
        }
    }

    pub fn first_tool(&self) -> Option<&'a Arc<Tool>> {
        self.entries.first().map(|&(tool, _)| tool)
    }
}
