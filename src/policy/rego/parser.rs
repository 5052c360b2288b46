//! Converts the syntax tree of regorus into [`ast`](super::ast). This is the allowlist of forms:
//! a form that is not converted here, or that regorus parses differently from OPA, is an error.

use std::path::Path;
use std::sync::Arc;

use regorus::unstable as syntax;
use regorus::unstable::{ArithOp, AssignOp, BinOp, BoolOp, Expr, Ref, RuleHead, Span};

use super::ast::{
    Branch, CollectionKind, Import, Literal, Modifier, Module, Name, Query, Rule, RuleKind,
    Statement, Term,
};
use super::desugaring::desugar;
use super::engine::{create_engine, split_error};
use super::number::{self, NumberSpellings};
use super::{CompileError, Location};
use crate::policy::source::SourceFile;

type Result<T> = std::result::Result<T, CompileError>;

pub fn parse_module(source: &SourceFile, spellings: &mut NumberSpellings) -> Result<Module> {
    let file: Arc<Path> = source.path.as_path().into();
    let mut engine = create_engine();
    if let Err(error) = engine.add_policy(String::new(), desugar(&source.text).into_owned()) {
        return Err(describe_syntax_error(&format!("{error:#}"), file));
    }
    let module = engine.get_modules().first().cloned();
    let location = Location { file: file.clone(), line: 1 };
    let module = module.ok_or_else(|| location.error("the file has no `package`"))?;
    Converter { file, spellings, has_future_not: false }.convert_module(&module)
}

fn describe_syntax_error(error: &str, file: Arc<Path>) -> CompileError {
    let (line, cause) = split_error(error);
    let line = line.unwrap_or_default();
    let hint = match cause {
        "invalid character" => "; look for a curly quote or a non-breaking space on this line",
        _ if cause.contains("keyword is required") => "; toolgate reads Rego v1",
        _ => "",
    };
    Location { file, line }.error(format!("{cause}{hint}"))
}

struct Converter<'a> {
    file: Arc<Path>,
    spellings: &'a mut NumberSpellings,
    has_future_not: bool,
}

impl Converter<'_> {
    fn locate(&self, span: &Span) -> Location {
        Location { file: self.file.clone(), line: span.line }
    }

    fn convert_module(&mut self, module: &syntax::Module) -> Result<Module> {
        let mut imports = Vec::new();
        for import in &module.imports {
            imports.extend(self.convert_import(import)?);
        }
        let mut rules = Vec::new();
        for rule in &module.policy {
            rules.extend(self.convert_rule(rule)?);
        }
        Ok(Module { package: self.convert_path(&module.package.refr)?, imports, rules })
    }

    fn convert_import(&mut self, import: &syntax::Import) -> Result<Option<Import>> {
        let path = self.convert_path(&import.refr)?;
        let location = self.locate(&import.span);
        match path.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            ["rego", "v1"]
            | ["future", "keywords"]
            | ["future", "keywords", "contains" | "every" | "if" | "in"] => Ok(None),
            ["future", "keywords", "not"] => {
                self.has_future_not = true;
                Ok(None)
            }
            ["input" | "data", ..] => {
                let alias = import.r#as.as_ref().map(|alias| alias.text().to_owned());
                let alias = alias.or_else(|| path.last().cloned()).unwrap_or_default();
                Ok(Some(Import { alias, path, location }))
            }
            _ => Err(location.error(format!(
                "the embedded engine does not support `import {}`; set `policy.opa` to use a running OPA",
                path.join(".")
            ))),
        }
    }

    /// Returns one rule for each body of `head if { ... } { ... }`.
    fn convert_rule(&mut self, rule: &syntax::Rule) -> Result<Vec<Rule>> {
        let location = self.locate(rule.span());
        let (reference, parameters, value, bodies) = match rule {
            syntax::Rule::Default { refr, args, value, .. } => {
                (refr, &args[..], Some(value), &[][..])
            }
            syntax::Rule::Spec { head, bodies, .. } => match head {
                RuleHead::Compr { refr, assign, .. } => {
                    (refr, &[][..], assign.as_ref().map(|assign| &assign.value), &bodies[..])
                }
                RuleHead::Func { refr, args, assign, .. } => {
                    (refr, &args[..], assign.as_ref().map(|assign| &assign.value), &bodies[..])
                }
                RuleHead::Set { refr, key: Some(key), .. } => {
                    (refr, &[][..], Some(key), &bodies[..])
                }
                RuleHead::Set { .. } => return Err(location.error(MISSING_KEYWORD)),
            },
        };
        let is_default = matches!(rule, syntax::Rule::Default { .. });
        let contains = matches!(rule, syntax::Rule::Spec { head: RuleHead::Set { .. }, .. });
        let (name, keys) = split_rule_name(self.convert_term(reference)?);
        let kind = match (parameters.len(), keys.is_empty()) {
            (0, true) if contains => RuleKind::Set,
            (0, true) => RuleKind::Complete,
            (0, false) if !is_default => RuleKind::Object { contains },
            (arity, true) => RuleKind::Function { arity },
            _ => return Err(location.error("the name of this rule must have constant keys")),
        };
        let parameters = self.convert_terms(parameters)?;
        let create_branch = |statements, value, location| Branch {
            parameters: parameters.clone(),
            query: Query { statements, outputs: [&keys[..], &[value]].concat(), depth: 0 },
            location,
        };
        let create_rule = |branch| Rule {
            name: name.clone(),
            kind,
            is_default,
            branches: vec![branch],
            location: location.clone(),
        };
        let value = self.convert_value(value)?;
        if bodies.is_empty() {
            return Ok(vec![create_rule(create_branch(Vec::new(), value, location.clone()))]);
        }
        let mut rules: Vec<Rule> = Vec::new();
        for body in bodies {
            let statements = self.convert_statements(&body.query)?;
            let Some(rule) = rules.last_mut().filter(|_| body.is_else) else {
                rules.push(create_rule(create_branch(statements, value.clone(), location.clone())));
                continue;
            };
            if matches!(kind, RuleKind::Set | RuleKind::Object { .. }) {
                return Err(location.error(
                    "`else` needs a rule with one value; move the alternatives to a function",
                ));
            }
            let value = self.convert_value(body.assign.as_ref().map(|assign| &assign.value))?;
            rule.branches.push(create_branch(statements, value, self.locate(&body.span)));
        }
        Ok(rules)
    }

    fn convert_value(&mut self, value: Option<&Ref<Expr>>) -> Result<Term> {
        value.map_or(Ok(Term::Constant(true.into())), |value| self.convert_term(value))
    }

    fn convert_statements(&mut self, query: &syntax::Query) -> Result<Vec<Statement>> {
        query.stmts.iter().map(|statement| self.convert_statement(statement)).collect()
    }

    fn convert_statement(&mut self, statement: &syntax::LiteralStmt) -> Result<Statement> {
        let identifier = |span: &Span| Term::Identifier(span.text().to_owned());
        let wildcard = || Term::Identifier("_".to_owned());
        let literal = match &statement.literal {
            syntax::Literal::Expr { expr, .. } => self.convert_literal(expr)?,
            syntax::Literal::NotExpr { expr, .. } => self.convert_negation(expr)?,
            syntax::Literal::SomeVars { vars, .. } => {
                Literal::Declare(vars.iter().map(identifier).collect())
            }
            syntax::Literal::SomeIn { key, value, collection, .. } => Literal::SomeIn {
                key: key.as_ref().map_or_else(|| Ok(wildcard()), |key| self.convert_term(key))?,
                value: self.convert_term(value)?,
                collection: self.convert_term(collection)?,
            },
            syntax::Literal::Every { key, value, domain, query, .. } => Literal::Every {
                key: key.as_ref().map_or_else(wildcard, identifier),
                value: identifier(value),
                domain: self.convert_term(domain)?,
                query: self.convert_query(query, &[])?,
            },
        };
        let mut modifiers = Vec::new();
        for modifier in &statement.with_mods {
            let target = Name { written: self.convert_path(&modifier.refr)?, path: None };
            let value = self.convert_term(&modifier.r#as)?;
            let value_name = value.to_path().map(|written| Name { written, path: None });
            modifiers.push(Modifier { target, value, value_name });
        }
        Ok(Statement { literal, modifiers, location: self.locate(&statement.span) })
    }

    fn convert_negation(&mut self, expr: &Expr) -> Result<Literal> {
        let location = self.locate(expr.span());
        if matches!(expr, Expr::AssignExpr { op: AssignOp::ColEq, .. }) {
            return Err(location.error("`not` cannot assign a variable; compare with `==`"));
        }
        // With the import, OPA reads these braces as a body.
        if self.has_future_not
            && matches!(expr, Expr::Set { .. } | Expr::SetCompr { .. } | Expr::Object { .. })
        {
            return Err(location.error("move the body of `not` to a rule, and negate that"));
        }
        let literal = Box::new(self.convert_literal(expr)?);
        Ok(Literal::Not { literal, covers_operands: self.has_future_not })
    }

    fn convert_literal(&mut self, expr: &Expr) -> Result<Literal> {
        let Expr::AssignExpr { op, lhs, rhs, .. } = expr else {
            return Ok(Literal::Test(self.convert_term(expr)?));
        };
        let (left, right) = (self.convert_term(lhs)?, self.convert_term(rhs)?);
        Ok(match op {
            AssignOp::Eq => Literal::Unify(left, right),
            AssignOp::ColEq => Literal::Assign(left, right),
        })
    }

    fn convert_query(&mut self, query: &syntax::Query, outputs: &[&Expr]) -> Result<Query> {
        let outputs = outputs.iter().map(|term| self.convert_term(term)).collect::<Result<_>>()?;
        Ok(Query { statements: self.convert_statements(query)?, outputs, depth: 0 })
    }

    fn convert_path(&mut self, expr: &Expr) -> Result<Vec<String>> {
        let path = self.convert_term(expr)?.to_path();
        path.ok_or_else(|| self.locate(expr.span()).error("expected a name with constant keys"))
    }

    fn convert_terms<'e>(
        &mut self,
        exprs: impl IntoIterator<Item = &'e Ref<Expr>>,
    ) -> Result<Vec<Term>> {
        exprs.into_iter().map(|expr| self.convert_term(expr)).collect()
    }

    fn convert_term(&mut self, expr: &Expr) -> Result<Term> {
        Ok(match expr {
            Expr::String { value, .. }
            | Expr::RawString { value, .. }
            | Expr::Bool { value, .. }
            | Expr::Null { value, .. } => Term::Constant(value.clone()),
            Expr::Number { span, .. } => self.convert_number(span.text(), span)?,
            Expr::Var { span, .. } => Term::Identifier(span.text().to_owned()),
            Expr::Array { items, .. } => Term::Array(self.convert_terms(items)?),
            Expr::Set { items, .. } => Term::Set(self.convert_terms(items)?),
            Expr::Object { fields, .. } => {
                let fields = fields.iter().map(|(_, key, value)| {
                    Ok((self.convert_term(key)?, self.convert_term(value)?))
                });
                Term::Object(fields.collect::<Result<_>>()?)
            }
            Expr::ArrayCompr { term, query, .. } => {
                Term::Comprehension(CollectionKind::Array, self.convert_query(query, &[term])?)
            }
            Expr::SetCompr { term, query, .. } => {
                Term::Comprehension(CollectionKind::Set, self.convert_query(query, &[term])?)
            }
            Expr::ObjectCompr { key, value, query, .. } => Term::Comprehension(
                CollectionKind::Object,
                self.convert_query(query, &[key, value])?,
            ),
            Expr::Call { fcn, params, .. } => Term::Call(
                Name { written: self.convert_path(fcn)?, path: None },
                self.convert_terms(params)?,
            ),
            Expr::RefDot { refr, field, .. } => {
                self.convert_term(refr)?.append_keys([Term::Constant(field.1.clone())])
            }
            Expr::RefBrack { refr, index, .. } => {
                self.convert_term(refr)?.append_keys([self.convert_term(index)?])
            }
            Expr::BinExpr { op, lhs, rhs, .. } => {
                let name = if matches!(op, BinOp::Union) { "or" } else { "and" };
                Term::Operator(name, self.convert_terms([lhs, rhs])?)
            }
            Expr::BoolExpr { op, lhs, rhs, .. } => {
                Term::Operator(get_comparison_name(op), self.convert_terms([lhs, rhs])?)
            }
            Expr::ArithExpr { op, lhs, rhs, .. } => {
                Term::Operator(get_arithmetic_name(op), self.convert_terms([lhs, rhs])?)
            }
            Expr::Membership { key, value, collection, .. } => {
                let name = if key.is_some() { "internal.member_3" } else { "internal.member_2" };
                Term::Operator(name, self.convert_terms(key.iter().chain([value, collection]))?)
            }
            Expr::UnaryExpr { span, expr, .. } if matches!(**expr, Expr::Number { .. }) => {
                self.convert_number(&format!("-{}", expr.span().text()), span)?
            }
            Expr::UnaryExpr { span, .. } => {
                return Err(self.locate(span).error("`-` needs a number; for `-x` write `0 - x`"));
            }
            Expr::AssignExpr { span, .. } => {
                return Err(self.locate(span).error("an assignment must be a statement"));
            }
        })
    }

    fn convert_number(&mut self, text: &str, span: &Span) -> Result<Term> {
        let value = number::parse_number(text, self.spellings);
        value.map(Term::Constant).ok_or_else(|| {
            self.locate(span).error(format!("the number `{text}` is out of the supported range"))
        })
    }
}

/// Splits the name of a rule at its first key that is not a constant string.
fn split_rule_name(reference: Term) -> (Vec<String>, Vec<Term>) {
    let Term::Reference(base, mut keys) = reference else {
        return (reference.to_path().unwrap_or_default(), Vec::new());
    };
    let constant_count = keys.iter().take_while(|key| key.as_str().is_some()).count();
    let computed_keys = keys.split_off(constant_count);
    (base.append_keys(keys).to_path().unwrap_or_default(), computed_keys)
}

const fn get_comparison_name(operator: &BoolOp) -> &'static str {
    match operator {
        BoolOp::Lt => "lt",
        BoolOp::Le => "lte",
        BoolOp::Eq => "equal",
        BoolOp::Ge => "gte",
        BoolOp::Gt => "gt",
        BoolOp::Ne => "neq",
    }
}

const fn get_arithmetic_name(operator: &ArithOp) -> &'static str {
    match operator {
        ArithOp::Add => "plus",
        ArithOp::Sub => "minus",
        ArithOp::Mul => "mul",
        ArithOp::Div => "div",
        ArithOp::Mod => "rem",
    }
}

const MISSING_KEYWORD: &str = "a rule needs `if`, `:=` or `contains`; toolgate reads Rego v1";
