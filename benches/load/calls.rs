//! The kinds of call. Each differs from the plain one in what its name says.

use toolgate::identity::jws::Algorithm;

#[derive(Clone, Copy)]
pub struct Calls {
    pub name: &'static str,
    /// How many make a round.
    pub count: usize,
    pub ask: Ask,
    /// How many agents take turns.
    pub callers: usize,
    /// How many tokens they have between them.
    pub tokens: usize,
    /// Every call has a token that was never seen before.
    pub new_token: bool,
    /// How tokens are signed. Opaque ones are not.
    pub signed: Option<Algorithm>,
    /// How many groups a token lists.
    pub groups: usize,
    pub bound: Bound,
    /// A header that names the caller's session or conversation.
    pub session: Option<&'static str>,
    pub more_headers: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Bound {
    No,
    Certificate,
    Proof(Algorithm),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ask {
    /// A decision that is cached.
    Tool,
    /// An amount that no call had before.
    Miss,
    /// The same, below zero, which one policy is slow to judge.
    Slow,
    /// A tool off the whitelist.
    Refused,
    Rest,
    /// A core tool, by a person.
    Core,
    /// One of so many different calls, in no order.
    OneOf {
        calls: usize,
        needs_approval: bool,
    },
    Attested,
    Body {
        bytes: usize,
        records: bool,
    },
}

impl Calls {
    pub const TOKEN: Self = Self {
        name: "token",
        count: 20_000,
        ask: Ask::Tool,
        callers: 100,
        tokens: 100,
        new_token: false,
        signed: Some(Algorithm::Rs256),
        groups: 0,
        bound: Bound::No,
        session: None,
        more_headers: 0,
    };
    pub const CERTIFICATE: Self =
        Self { name: "certificate", bound: Bound::Certificate, ..Self::TOKEN };
    pub const MISS: Self = Self { name: "miss", count: 10_000, ask: Ask::Miss, ..Self::TOKEN };
    pub const PROOF: Self =
        Self { name: "proof", count: 5000, bound: Bound::Proof(Algorithm::Es256), ..Self::TOKEN };
    pub const NEW_TOKEN: Self =
        Self { name: "new-token", count: 1500, new_token: true, ..Self::PROOF };
    pub const REFUSED: Self = Self { name: "refused", ask: Ask::Refused, ..Self::TOKEN };

    pub const fn named(self, name: &'static str) -> Self {
        Self { name, ..self }
    }

    pub fn has_proof(self) -> bool {
        matches!(self.bound, Bound::Proof(_))
    }

    /// How many different requests a load of `count` needs.
    pub fn distinct(self, count: usize) -> usize {
        match self.ask {
            _ if self.has_proof() || self.new_token => count,
            Ask::Miss | Ask::Slow | Ask::OneOf { .. } | Ask::Attested => count,
            Ask::Body { .. } => 8,
            Ask::Tool | Ask::Refused | Ask::Rest | Ask::Core => count.min(self.tokens.max(2000)),
        }
    }
}
