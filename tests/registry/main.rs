//! Registered agents, revocations and opaque tokens.

#[path = "../support/mod.rs"]
mod support;

#[path = "../support/desk.rs"]
mod desk;

mod agents;
mod issuer;
mod opaque;
mod revocations;

use serde_json::json;
use support::{Draft, World};

fn world() -> World {
    let mut world = World::new();
    world.set("", json!({"portal": {"url": desk::PORTAL}}));
    world.set("/listen", json!({"portal": "127.0.0.1:0"}));
    world
}

fn admin() -> Draft {
    desk::visitor("root", "stoa.admin")
}

fn officer() -> Draft {
    desk::visitor("carol", "stoa.security")
}

/// Of the team that owns acme:crm.
fn owner() -> Draft {
    desk::visitor("olga", "stoa.product_owner").claims(json!({"teams": ["sales"]}))
}
