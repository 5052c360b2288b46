use crate::starter::{BOT, SUPPORT, Starter, assert_has, each};

#[test]
fn it_lists_the_catalog_with_effects() {
    let starter = Starter::new();
    assert_eq!(each(&starter.run("tools --json").json(), "name").len(), 35 + 15 + 8);
    let table = starter.run("tools").succeeded();
    let row = table.lines().find(|row| row.starts_with("acme:crm:delete_customer")).unwrap();
    let cells: Vec<_> = row.split_whitespace().skip(1).collect();
    assert_eq!(cells, ["tool", "destructive", "-", "-", "sales", "prod"]);
}

#[test]
fn it_lists_what_one_caller_may_use() {
    let starter = Starter::new();
    let names = each(&starter.run(&format!("tools --json {BOT}")).json(), "name");
    assert_eq!(names, ["stoa_list_tools", "acme:billing:refund", "acme:crm:search_customers"]);
    let refused = starter.run(&format!("tools {BOT} --binding none"));
    assert_eq!(refused.code, 1);
    assert_has(&refused.err, "token_unbound");
}

#[test]
fn a_server_shows_its_own_names() {
    let starter = Starter::edited("# api: acme:crm", "api: acme:crm");
    let rows = starter.run(&format!("tools --json --server http://localhost:8080/mcp {SUPPORT}"));
    assert_eq!(each(&rows.json(), "wire_name"), ["export_customers", "search_customers"]);
}
