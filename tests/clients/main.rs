//! Real MCP clients, servers and an authorization server, through both doors.

#[path = "../support/mod.rs"]
mod support;

/// Makes two tests of each `async fn name(door: Door)`.
macro_rules! through_both_doors {
    ($($name:ident),+ $(,)?) => {
        through_both_doors!(envoy = Envoy: $($name),+);
        through_both_doors!(proxy = Proxy: $($name),+);
    };
    ($module:ident = $door:ident: $($name:ident),+) => {
        mod $module {$(
            #[tokio::test]
            #[ignore = "needs Envoy, Node and the MCP SDKs: run tests/run"]
            async fn $name() {
                super::$name(super::Door::$door).await;
            }
        )+}
    };
}

mod commands;
mod conformance;
mod everything;
mod python;
mod site;
mod typescript;
