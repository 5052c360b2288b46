//! Calls the builtins of regorus that agree with OPA.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

use regorus::Value;
use regorus::unstable::{BUILTINS, Expr, Parser, Ref, Source};

/// Fails where regorus returns undefined, which it does for some invalid arguments.
pub fn call(name: &str, arguments: &[Value]) -> Option<Value> {
    call_partial(name, arguments).filter(|result| *result != Value::Undefined)
}

pub fn call_partial(name: &str, arguments: &[Value]) -> Option<Value> {
    // A builtin takes the syntax of its arguments, only for the locations in its errors.
    static ARGUMENT_SYNTAX: LazyLock<Option<[Ref<Expr>; 4]>> = LazyLock::new(|| {
        let source = Source::from_contents(String::new(), "null".into()).ok()?;
        let expr = Ref::new(Parser::new(&source).ok()?.parse_expr().ok()?);
        Some(std::array::repeat(expr))
    });
    let (syntax, (function, _)) = (ARGUMENT_SYNTAX.as_ref()?, BUILTINS.get(name)?);
    let (span, syntax) = (syntax[0].span(), syntax.get(..arguments.len())?);
    // Calls with constant arguments run at load, where a panic must not end a reload.
    catch_unwind(AssertUnwindSafe(|| function(span, syntax, arguments, true))).ok()?.ok()
}
