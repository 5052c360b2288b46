//! The examples in `docs/policy.md` do what it says.

use crate::support::process::toolgate;
use crate::templates::starter;

fn examples(language: &str) -> impl Iterator<Item = &'static str> {
    let blocks = include_str!("../../docs/policy.md").split("```").skip(1).step_by(2);
    blocks.filter_map(move |block| block.strip_prefix(language))
}

#[test]
fn its_policies_pass_its_table() {
    let folder = starter("amount-limit");
    let write = |name: &str, text| std::fs::write(folder.path().join(name), text).unwrap();
    for (number, policy) in examples("rego").enumerate() {
        write(&format!("policy/{number}.rego"), policy);
    }
    write("tests/email.yaml", examples("yaml").find(|block| block.contains("tests:")).unwrap());
    assert_eq!(
        toolgate(folder.path(), "test tests/email.yaml", &[]).succeeded().trim(),
        "4 passed, 0 failed"
    );
}
