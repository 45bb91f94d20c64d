"""Detects and tracks objects in videos, and counts each of them once."""

lazy from petdino_video.crossings import Line as Line
lazy from petdino_video.decoding import Video as Video
lazy from petdino_video.decoding import read_frame as read_frame
lazy from petdino_video.installation import check_installation as check_installation
lazy from petdino_video.run import VideoRun as VideoRun
lazy from petdino_video.run import VideoStream as VideoStream
lazy from petdino_video.run import detect_videos as detect_videos
lazy from petdino_video.settings import VideoSettings as VideoSettings
lazy from petdino_video.summary import VideoSummary as VideoSummary
