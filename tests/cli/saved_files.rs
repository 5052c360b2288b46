//! Files as editors really save them.

use serde_json::Value;

use crate::starter::{CONFIG, Starter, assert_has};

const FILES: [&str; 5] =
    [CONFIG, "apis/billing.yaml", "dev/jwks.json", "policy/amount-limit.rego", "tests/main.yaml"];

fn results(starter: &Starter) -> [String; 2] {
    ["tools", "test"].map(|command| starter.run(command).succeeded())
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    ["\u{feff}", text].concat().encode_utf16().flat_map(bytes).collect()
}

#[test]
fn line_ends_and_encodings_change_nothing() {
    let clean = results(&Starter::new());
    let forms: [fn(&str) -> Vec<u8>; 6] = [
        |text| text.replace('\n', "\r\n").into(),
        |text| format!("\u{feff}{text}").into(),
        |text| text.replace('\n', "  \n").into(),
        |text| text.trim_end().into(),
        |text| utf16(&text.replace('\n', "\r\n"), u16::to_le_bytes),
        |text| utf16(text, u16::to_be_bytes),
    ];
    for (index, form) in forms.iter().enumerate() {
        let starter = Starter::new();
        FILES.iter().for_each(|name| starter.write(name, form(&starter.read(name))));
        assert_eq!(results(&starter), clean, "form {index}");
    }
}

#[test]
fn document_markers_and_json_change_nothing() {
    let starter = Starter::new();
    let (clean, yaml) = (results(&starter), starter.read(CONFIG));
    let json = format!("{:#}", serde_saphyr::from_str::<Value>(&yaml).unwrap());
    for text in [format!("---\n{yaml}...\n"), json.replace("  ", "\t"), json] {
        starter.write(CONFIG, &text);
        assert_eq!(results(&starter), clean, "{text}");
    }
}

#[test]
fn a_legacy_encoding_is_named() {
    for name in FILES {
        let starter = Starter::new();
        starter.write(name, [starter.read(name).as_bytes(), b"# caf\xe9\n"].concat());
        let output = starter.run("test");
        assert_eq!(output.code, 1);
        assert_has(&output.err, &format!("{name}` is not UTF-8 text; save it as UTF-8"));
    }
}

#[test]
fn what_only_looks_like_yaml_is_named() {
    for (old, new, said) in [
        ("ext_authz: ", "ext_authz:\u{a0}", "no-break space"),
        ("  rego", "\u{a0}\u{a0}rego", "no-break space"),
        ("# yaml-language-server: $schema", "// exported", "a comment starts with `#`"),
    ] {
        assert_has(&format!("{:?}", Starter::edited(old, new).errors()), said);
    }
}

#[test]
fn an_error_has_the_same_line_after_crlf_and_wide_characters() {
    let starter = Starter::edited("team: sales", "team: 営業 # é");
    starter.edit("agents:", "agnets:");
    starter.edit("rego: [policy]", "rego: policy");
    let errors = starter.errors();
    starter.write(CONFIG, starter.read(CONFIG).replace('\n', "\r\n"));
    assert_eq!(starter.errors(), errors);
    let lines: Vec<_> = errors.iter().map(|(line, _)| *line).collect();
    assert_eq!(lines, ["agnets", "rego"].map(|piece| starter.line_of(piece)));
}
