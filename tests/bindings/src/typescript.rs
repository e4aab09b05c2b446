//! The WIT as TypeScript declarations, in the shapes that componentize-qjs uses. Other generators have `undefined` for none.

use anyhow::{Context, Result, bail};
use heck::{ToLowerCamelCase, ToUpperCamelCase};
use wit_bindgen_core::wit_parser::{Docs, Function, InterfaceId, PackageId, Resolve, Type, TypeDefKind, TypeOwner};

pub fn declarations(resolve: &Resolve, package: PackageId) -> Result<String> {
    let mut text =
        String::from("// Generated from the WIT. A module's default export is the host's side of an import.\n");
    for &interface in resolve.packages[package].interfaces.values() {
        text += &module(resolve, interface)?;
    }
    Ok(text)
}

fn module(resolve: &Resolve, id: InterfaceId) -> Result<String> {
    let (interface, mut lines) = (&resolve.interfaces[id], Vec::new());
    for (name, &kind) in &interface.types {
        let (name, definition) = (name.to_upper_camel_case(), &resolve.types[kind]);
        lines.extend(comment(&definition.docs));
        lines.push(match definition.kind {
            TypeDefKind::Type(Type::Id(other))
                if let TypeOwner::Interface(owner) = resolve.types[other].owner
                    && owner != id =>
            {
                format!(
                    "export type {name} = import({:?}).{name};",
                    resolve.id_of(owner).context("an interface has no name")?
                )
            }
            ref kind => format!("export type {name} = {};", shape(resolve, kind)?),
        });
    }
    lines.push("export interface Functions {".into());
    for function in interface.functions.values() {
        lines.extend(
            comment(&function.docs).into_iter().chain([signature(resolve, function)?]).map(|line| format!("  {line}")),
        );
    }
    lines.extend(["}", "const host: Functions;", "export default host;"].map(String::from));
    let body: String = lines.iter().map(|line| format!("  {line}\n")).collect();
    Ok(format!("\ndeclare module {:?} {{\n{body}}}\n", resolve.id_of(id).context("an interface has no name")?))
}

fn comment(docs: &Docs) -> Option<String> {
    docs.contents.as_ref().map(|text| format!("/** {} */", text.replace('\n', " ").replace("*/", "* /")))
}

/// The error of a function's `result` is thrown.
fn signature(resolve: &Resolve, function: &Function) -> Result<String> {
    let parameters =
        function.params.iter().map(|it| Ok(format!("{}: {}", it.name.to_lower_camel_case(), named(resolve, it.ty)?)));
    let returned = match function.result {
        Some(Type::Id(id)) if let TypeDefKind::Result(result) = &resolve.types[id].kind => result.ok,
        other => other,
    };
    let returned = returned.map_or(Ok("void".into()), |kind| named(resolve, kind))?;
    Ok(format!(
        "{}({}): {returned};",
        function.name.to_lower_camel_case(),
        parameters.collect::<Result<Vec<_>>>()?.join(", ")
    ))
}

fn named(resolve: &Resolve, kind: Type) -> Result<String> {
    Ok(match kind {
        Type::Bool => "boolean".into(),
        Type::U64 | Type::S64 => "bigint".into(),
        Type::Char | Type::String => "string".into(),
        Type::Id(id) if let Some(name) = &resolve.types[id].name => name.to_upper_camel_case(),
        Type::Id(id) => shape(resolve, &resolve.types[id].kind)?,
        _ => "number".into(),
    })
}

fn shape(resolve: &Resolve, kind: &TypeDefKind) -> Result<String> {
    let joined = |parts: Vec<Result<String>>, between| {
        parts.into_iter().collect::<Result<Vec<_>>>().map(|parts| parts.join(between))
    };
    Ok(match kind {
        TypeDefKind::Type(kind) => named(resolve, *kind)?,
        TypeDefKind::List(Type::U8) => "Uint8Array".into(),
        TypeDefKind::List(item) => format!("Array<{}>", named(resolve, *item)?),
        TypeDefKind::Option(inner) => format!("{} | null", named(resolve, *inner)?),
        TypeDefKind::Tuple(tuple) => {
            format!("[{}]", joined(tuple.types.iter().map(|&kind| named(resolve, kind)).collect(), ", ")?)
        }
        TypeDefKind::Enum(cases) => {
            joined(cases.cases.iter().map(|case| Ok(format!("{:?}", case.name))).collect(), " | ")?
        }
        TypeDefKind::Record(record) => {
            let fields = record.fields.iter().map(|field| {
                let is_optional =
                    matches!(field.ty, Type::Id(id) if matches!(resolve.types[id].kind, TypeDefKind::Option(_)));
                Ok(format!(
                    "{}{}: {}",
                    field.name.to_lower_camel_case(),
                    if is_optional { "?" } else { "" },
                    named(resolve, field.ty)?
                ))
            });
            format!("{{ {} }}", joined(fields.collect(), "; ")?)
        }
        TypeDefKind::Variant(variant) => {
            let cases = variant.cases.iter().map(|case| {
                let value = case.ty.map(|kind| named(resolve, kind)).transpose()?.map(|kind| format!("; val: {kind}"));
                Ok(format!("{{ tag: {:?}{} }}", case.name, value.unwrap_or_default()))
            });
            joined(cases.collect(), " | ")?
        }
        other => bail!("there is no TypeScript for a WIT {} yet", other.as_str()),
    })
}
