"""What an ε is judged against: the usual tiers, published deployments, and the ways out."""

TIERS = (
    "By convention, ε up to 1 is called strong, up to 10 reasonable, and above that the case needs "
    "other evidence. These are habits of the field, not law: the GDPR names no number."
)
DEPLOYMENT_COLUMNS = ("Deployment", "Guarantee", "δ", "For one")
DEPLOYMENTS = (
    ("Wikimedia, daily page views (2023)", "ρ 0.015, so ε under 1", "1e-7", "device, for one day"),
    ("Apple, popular emojis (2017)", "ε 4, local", "0", "event"),
    ("Google, Gboard's Spanish next-word model (2022)", "ρ 0.81", "none stated", "device"),
    ("Israel's Ministry of Health, births of 2014 (2024)", "ε 9.98", "none stated", "birth"),
    ("Microsoft, CTDC victim-perpetrator data (2023)", "ε 12", "5.8e-6", "person"),
    (
        "US Census 2020, redistricting tables of people (2021)",
        "ρ 2.56, so ε 17.14",
        "1e-10",
        "person",
    ),
)
DEPLOYMENTS_SOURCE = (
    "From OpenDP's registry of deployments (opendp/deployments-registry-data, July 2026). "
    "The units "
    "differ, so the figures do not rank the deployments."
)
WAYS_OUT = (
    "Pretrain on public data, and use the private data only to fine-tune.",
    "Get more data: the same ε then costs less accuracy.",
    "Use a simpler model, or train fewer of its weights.",
    "Accept a larger ε, and justify it.",
    "Release DP statistics or synthetic data in place of a model.",
)


def deployments_in_epsilon() -> list[tuple[str, str, str]]:
    """Those that state an ε, without the rest of their guarantee."""
    return [
        (name, f"ε{said.partition('ε')[2]}", unit)
        for name, said, _, unit in DEPLOYMENTS
        if "ε" in said
    ]


def tier(epsilon: float | None) -> str:
    if epsilon is None or epsilon > 10:
        return "needs other evidence"
    return "strong" if epsilon <= 1 else "reasonable"
