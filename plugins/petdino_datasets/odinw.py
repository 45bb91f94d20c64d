"""Object Detection in the Wild: 35 small data sets, and the 13 of them that GLIP first used."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from petdino_core import PetDinoError
from petdino_core.data import Category, Record, Sources
from petdino_datasets.coco import Coco

FOLDERS = {
    "AerialMaritimeDrone_large": "AerialMaritimeDrone/large",
    "AerialMaritimeDrone_tiled": "AerialMaritimeDrone/tiled",
    "AmericanSignLanguageLetters": "AmericanSignLanguageLetters/American Sign Language Letters.v1-v1.coco",
    "Aquarium": "Aquarium/Aquarium Combined.v2-raw-1024.coco",
    "BCCD": "BCCD/BCCD.v3-raw.coco",
    "boggleBoards": "boggleBoards/416x416AutoOrient/export",
    "brackishUnderwater": "brackishUnderwater/960x540",
    "ChessPieces": "ChessPieces/Chess Pieces.v23-raw.coco",
    "CottontailRabbits": "CottontailRabbits",
    "dice": "dice/mediumColor/export",
    "DroneControl": "DroneControl/Drone Control.v3-raw.coco",
    "EgoHands_generic": "EgoHands/generic",
    "EgoHands_specific": "EgoHands/specific",
    "HardHatWorkers": "HardHatWorkers/raw",
    "MaskWearing": "MaskWearing/raw",
    "MountainDewCommercial": "MountainDewCommercial",
    "NorthAmericaMushrooms": "NorthAmericaMushrooms/North American Mushrooms.v1-416x416.coco",
    "openPoetryVision": "openPoetryVision/512x512",
    "OxfordPets_by_breed": "OxfordPets/by-breed",
    "OxfordPets_by_species": "OxfordPets/by-species",
    "PKLot": "PKLot/640",
    "Packages": "Packages/Raw",
    "PascalVOC": "PascalVOC",
    "pistols": "pistols/export",
    "plantdoc": "plantdoc/416x416",
    "pothole": "pothole",
    "Raccoon": "Raccoon/Raccoon.v2-raw.coco",
    "selfdrivingCar": "selfdrivingCar/fixedLarge/export",
    "ShellfishOpenImages": "ShellfishOpenImages/raw",
    "ThermalCheetah": "ThermalCheetah",
    "thermalDogsAndPeople": "thermalDogsAndPeople",
    "UnoCards": "UnoCards/raw",
    "VehiclesOpenImages": "VehiclesOpenImages/416x416",
    "WildfireSmoke": "WildfireSmoke",
    "websiteScreenshots": "websiteScreenshots",
}
THIRTEEN = (
    "AerialMaritimeDrone_large",
    "Aquarium",
    "CottontailRabbits",
    "EgoHands_generic",
    "NorthAmericaMushrooms",
    "Packages",
    "PascalVOC",
    "pistols",
    "pothole",
    "Raccoon",
    "ShellfishOpenImages",
    "thermalDogsAndPeople",
    "VehiclesOpenImages",
)
_CHESS_PIECES = [
    f"{side} {piece}" for side in ("black", "white") for piece in ("bishop", "king", "knight", "pawn", "queen", "rook")
]
CLASS_NAME_OVERRIDES: dict[str, Mapping[Any, str]] = {
    "ChessPieces": dict(enumerate(["  ", *_CHESS_PIECES], 1)),
    "CottontailRabbits": {1: "rabbit"},
    "NorthAmericaMushrooms": {1: "flat mushroom", 2: "yellow mushroom"},
}
"""The authors' names, by category id, where they differ from the files'."""
CAPTIONS = {
    "EgoHands_generic": ("", "hand", " of a person"),
    "Packages": ("there is a ", "package", " on the porch"),
    "pothole": ("there are some ", "holes", " on the road"),
}
"""The `Category.caption` of each member that has one. These members have a single class."""


class Odinw35(Coco):
    """ODinW as downloaded: the root directory as the suite of 35, or one data set's directory."""

    overrules: tuple[str, ...] = ("coco", "roboflow", "odinw13")
    file_stem = r"((?:train|val|test)_|)annotations_without_background"
    member_names = tuple(FOLDERS)

    def list_members(self) -> Mapping[str, Path]:
        members = {name: self.location / FOLDERS[name] for name in self.member_names}
        missing = [directory for directory in members.values() if not _is_odinw_dataset(directory)]
        if len(missing) == len(members):
            return {}
        if missing:
            raise PetDinoError(
                f"ODinW{len(members)} lacks {len(missing)} of its data sets, such as {missing[0]}; "
                "give odinw13:DIRECTORY for the smaller suite, or one data set's directory."
            )
        return members

    def get_split_name(self, path: Path) -> str:
        return path.parent.name if path.name.startswith("annotations") else path.name.partition("_")[0]

    def read(self, split: Path, sources: Sources) -> Iterator[Record]:
        directory = split.parent.parent if split.name.startswith("annotations") else split.parent
        member = next((name for name, pattern in FOLDERS.items() if directory.match(pattern)), "")
        for record in super().read(split, sources):
            if isinstance(record, Category):
                name = CLASS_NAME_OVERRIDES.get(member, {}).get(record.id, record.name)
                record = record._replace(name=name, caption=CAPTIONS.get(member))
            yield record


def _is_odinw_dataset(directory: Path) -> bool:
    return directory.is_dir() and bool(Odinw35(directory).splits())


class Odinw13(Odinw35):
    """ODinW's root directory as the suite of 13."""

    overrules = ()
    member_names = THIRTEEN
